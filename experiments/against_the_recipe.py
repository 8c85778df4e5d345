#!/usr/bin/env python3
"""automc against a hand recipe on CIFAR-10, for the same wall-clock time and with cold caches.

    against_the_recipe.py FOLDER resnet20_latency [--ratios 0 0.5 0.75] [--no-solver] [key=value ...]

Every file is judged by referee.py on the test set, which uses none of automc's code.
"""

import argparse
import json
import subprocess
import sys
from math import log
from pathlib import Path
from statistics import median
from typing import Any

from cifar import HERE, depth_of, judge, parser_for, run, trials_of

from automc.config import load_config


def run_recipe(folder: Path, depth: int, ratio: float, seconds: float, out: Path) -> None:
    """With nothing pruned the recipe is int8 alone, and needs no training."""
    if not (out / "model.onnx").exists():
        settings = {"--depth": depth, "--ratio": ratio, "--seconds": seconds if ratio else 0.001, "--out": out}
        arguments = [str(each) for pair in settings.items() for each in pair]
        subprocess.run([sys.executable, HERE / "hand_recipe.py", folder, *arguments], check=True)


def solvers_policy(summary: dict[str, Any], trials: list[dict[str, Any]]) -> Any:
    """Of the first proposals, which are made before any trial has been seen, the nearest to the winner's speed."""
    first = sorted((trial for trial in trials if trial["origin"] == "solver"), key=lambda trial: trial["number"])[:5]

    def distance(trial: dict[str, Any]) -> float:
        return abs(log(trial["baseline_latency_ms"] / trial["metrics"]["latency_ms"] / summary["best"]["speedup"]))

    return min(first, key=distance)["policy"]


def describe_search(summary: dict[str, Any], trials: list[dict[str, Any]]) -> str:
    best, usage, phases = summary["best"], summary["usage"], summary["phases"]
    scored = [trial["policy"] for trial in trials if trial["metrics"]]
    policies = {json.dumps([policy["layers"], policy["removed_blocks"]]) for policy in scored}
    cheap = median(trial["seconds"] for trial in trials if trial["fidelity"] == "repaired")
    busy = sum(trial["seconds"] / (1 if trial["fidelity"] == "long" else usage["cores"]) for trial in trials)
    # What the driver does while a core waits for it is counted twice, so this is an upper bound.
    overhead = phases["search"] + phases.get("finish", 0) - busy + usage["plumbing"] / usage["cores"]
    return (
        f"summary.json: {summary['status']}, test accuracy {best['test_score']:.2f}, {best['speedup']:.2f}×, "
        f"{best['macs'] / summary['baseline']['macs']:.1%} of the MACs, on {summary['hardware']}.\n"
        f"{len(policies)} distinct policies in {usage['seconds']:.0f} s and {usage['gigabytes']:.1f} GB; "
        f"{', '.join(f'{phase} {seconds:.0f} s' for phase, seconds in phases.items())}.\n"
        f"The median repaired trial took {cheap:.1f} s, and Ray, Optuna and MLflow {overhead / usage['seconds']:.1%}."
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("config", help="the name of a config beside this script, without .yaml")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--ratios", type=float, nargs="*", default=[0, 0.5, 0.75])
    parser.add_argument("--solver", action=argparse.BooleanOptionalAction, default=True, help="add the solver alone")
    arguments = parser.parse_intermixed_args()
    folder, out, config, overrides = arguments.folder, arguments.out, arguments.config, arguments.overrides
    depth, seconds = depth_of(config), load_config(HERE / f"{config}.yaml", overrides).search.time

    files, baseline = {}, out / config / "baseline/model.onnx"
    for ratio in arguments.ratios:
        recipe = out / f"recipe-{depth}-{ratio:g}-{seconds:g}s"
        run_recipe(folder, depth, ratio, seconds, recipe)
        files[f"recipe, ratio {ratio:g}"], baseline = recipe / "model.onnx", recipe / "baseline.onnx"
    summary, trials = run(folder, "search", config, overrides, out / config), trials_of(out / config)
    if arguments.solver:
        policy = out / f"{config}-solver-policy.json"
        policy.write_text(json.dumps(solvers_policy(summary, trials)))
        run(folder, "apply", config, ["--policy", str(policy), *overrides], out / f"{config}-solver")
        files["solver alone"] = out / f"{config}-solver/best/model.onnx"
    files["automc"] = out / config / "best/model.onnx"

    print("\n| Method | Test accuracy | Points lost | Speed-up | Size |\n|---|---|---|---|---|")
    for name, file in files.items():
        row = "| {accuracy:.2f} | {lost:.2f} | {speedup:.2f}× | {kilobytes:.1f} kB |"
        print(f"| {name}", row.format(**judge(folder, baseline, file)))
    print(f"\n{describe_search(summary, trials)}")


if __name__ == "__main__":
    main()
