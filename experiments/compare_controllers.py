#!/usr/bin/env python3
"""The controllers on ResNet-20 at half its MACs: the same start, the same number of trials, and no training.

    compare_controllers.py FOLDER [--controllers tpe ddpg random] [--seeds 3] [--trials 40]

Prints a table, and draws each run's least divergence so far in controllers.svg.
"""

from itertools import accumulate
from math import inf
from statistics import fmean

from cifar import parser_for, run, trials_of
from matplotlib.figure import Figure


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--controllers", nargs="+", default=["tpe", "gp", "cmaes", "nsga2", "ddpg", "random"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=40)
    arguments = parser.parse_args()
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    rows = []
    for index, controller in enumerate(arguments.controllers):
        curves, scores = [], []
        for seed in range(arguments.seeds):
            out = arguments.out / f"controller-{controller}-{seed}"
            settings = [f"search.controller={controller}", f"seed={seed}", f"search.trials={arguments.trials}"]
            settings += ["train.epochs=0", "data.test=null"]
            summary = run(arguments.folder, "search", "resnet20_macs", settings, out, arguments.out / "shared.cache")
            divergences = (trial["divergence"] if trial["met"] else inf for trial in trials_of(out))
            curves.append(list(accumulate(divergences, min)))
            scores.append(summary["best"]["score"])
            label = None if seed else controller
            axes.step(range(1, len(curves[-1]) + 1), curves[-1], f"C{index}", where="post", alpha=0.8, label=label)
        ends = [curve[-1] for curve in curves]
        rows.append(
            f"| `{controller}` | {fmean(ends):.3f} ({min(ends):.3f} to {max(ends):.3f}) "
            f"| {fmean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f}) |"
        )
    axes.set(xlabel="Trials", ylabel="Least divergence within the limit")
    axes.legend()
    figure.savefig(arguments.out / "controllers.svg", metadata={"Date": None})
    print("\n| Controller | Divergence | Validation accuracy |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
