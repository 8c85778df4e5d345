#!/usr/bin/env python3
"""The real planners on simulated models: what each controller adds, and what more cores do.

    simulate_search.py [controllers] [cores] [--seeds 8] [--time 10m]

A cell is the winner's cost or loss as a share of the first column's, as a geometric mean over the seeds, with its
standard error. In brackets are the points that the winners lose on unseen examples. tests/planning/lifelike.py has
the models.
"""

import argparse
import sys
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.planning.lifelike import FAMILIES, ClusterSimulation, LifelikeModel

WORK = {
    "CNN, loss at half the MACs": ("cnn", {"maximize": "score", "limits": {"macs": "50%"}}),
    "CNN, latency within 2 points": ("cnn", {"minimize": "latency", "max_drop": 2}),
    "MLP, MACs within 2 points": ("mlp", {"minimize": "macs", "max_drop": 2}),
    "Pretrained, latency within 2 points": ("pretrained", {"minimize": "latency", "max_drop": 2}),
}


def outcome(work: str, controller: str, cores: int, seed: int, time: str) -> tuple[float, float]:
    """What the goal wants less of, and the points lost."""
    family, goal = WORK[work]
    model = LifelikeModel(FAMILIES[family], seed)
    settings: dict[str, Any] = {"goal": goal, "search": {"time": time, "controller": controller}, "seed": seed}
    search = ClusterSimulation(model, settings, seed, cores).search()
    point, lost = search.history.best.point, search.test_drop()
    if "limits" in goal:
        return lost, lost
    return model.latency(point) if goal["minimize"] == "latency" else model.costs(point, "macs"), lost


def print_table(columns: dict[str, tuple[str, int]], seeds: int, time: str) -> None:
    print("\n| Work |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    overall: list[list[float]] = []
    for work in WORK:
        results = [[outcome(work, *column, seed, time) for seed in range(seeds)] for column in columns.values()]
        cells, means = [], []
        for column in results:
            ratios = [log(own / first) for (own, _), (first, _) in zip(column, results[0], strict=True)]
            means.append(fmean(ratios))
            share, lost = exp(means[-1]), fmean(lost for _, lost in column)
            cells.append(f"{share:.2f} ± {share * stdev(ratios) / sqrt(seeds):.2f} ({lost:.2f})")
        overall.append(means)
        print(f"| {work} |", " | ".join(cells), "|", flush=True)
    print("| All |", " | ".join(f"{exp(fmean(column)):.2f}" for column in zip(*overall, strict=True)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["controllers", "cores"])
    parser.add_argument("--controllers", nargs="+", default=["solver", "random", "tpe", "ddpg"])
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 8, 32, 256])
    parser.add_argument("--seeds", type=int, default=8, help="at least 2")
    parser.add_argument("--time", default="10m")
    arguments = parser.parse_args()
    if "controllers" in arguments.tables:
        print_table({f"`{name}`": (name, 2) for name in arguments.controllers}, arguments.seeds, arguments.time)
    if "cores" in arguments.tables:
        print_table({f"{cores} cores": ("auto", cores) for cores in arguments.cores}, arguments.seeds, arguments.time)


if __name__ == "__main__":
    main()
