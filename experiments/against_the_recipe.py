#!/usr/bin/env python3
"""automc against a hand recipe on CIFAR-10, for the same wall-clock time and with cold caches.

    against_the_recipe.py FOLDER resnet20_latency [--ratios 0 0.5 0.75] [--out runs/benchmark] [key=value ...]

FOLDER holds weights/ and data/cifar10/; docs/benchmarks.md says where they come from.
Every file is judged by referee.py on the test set, which uses none of automc's code. A step whose result is
already in the output folder is not run again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from automc.config import load_config

HERE = Path(__file__).parent


def run_recipe(folder: Path, depth: int, ratio: float, seconds: float, out: Path) -> None:
    """With nothing pruned the recipe is int8 alone, and needs no training."""
    if not (out / "model.onnx").exists():
        settings = {"--depth": depth, "--ratio": ratio, "--seconds": seconds if ratio else 0.001, "--out": out}
        arguments = [str(each) for pair in settings.items() for each in pair]
        subprocess.run([sys.executable, HERE / "hand_recipe.py", folder, *arguments], check=True)


def run_search(config: Path, overrides: list[str], out: Path) -> dict[str, float]:
    """The wall-clock seconds, and the peak memory of all the search's processes, with shared pages counted once."""
    record = out.with_suffix(".json")
    if not record.exists():
        started, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "automc", "search", config, f"output={out}", *overrides]
        search = psutil.Popen(command, env=os.environ | {"AUTOMC_CACHE": str(out.with_suffix(".cache"))})
        while search.poll() is None:
            try:
                peak = max(peak, sum(each.memory_full_info().pss for each in [search, *search.children(True)]))
                search.wait(5)
            except (psutil.NoSuchProcess, psutil.TimeoutExpired):
                continue
        record.write_text(json.dumps({"seconds": time.monotonic() - started, "gigabytes": peak / 1e9}))
    return json.loads(record.read_text())


def judge(folder: Path, baseline: Path, candidate: Path) -> dict[str, float]:
    command = [HERE / "referee.py", baseline, candidate, "--data", folder / "data/cifar10/test.parquet"]
    return json.loads(subprocess.check_output([sys.executable, *command]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("config", help="the name of a config beside this script, without .yaml")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--ratios", type=float, nargs="+", default=[0, 0.5, 0.75])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_intermixed_args()
    folder, out, path = arguments.folder, arguments.out, HERE / f"{arguments.config}.yaml"
    config = load_config(path, arguments.overrides)
    depth, seconds = config.model.args["depth"], config.search.time

    paths = {
        "model.weights": f"weights/cifar_resnet{depth}.th",
        "data.train": "data/cifar10/train-*.parquet",
        "data.validation": "data/cifar10/validation.parquet",
        "data.test": "data/cifar10/test.parquet",
    }
    overrides = [*(f"{key}={json.dumps(str(folder / name))}" for key, name in paths.items()), *arguments.overrides]

    files = {}
    for ratio in arguments.ratios:
        recipe = out / f"recipe-{depth}-{ratio:g}-{seconds:g}s"
        run_recipe(folder, depth, ratio, seconds, recipe)
        files[f"recipe, ratio {ratio:g}"] = recipe / "model.onnx"
    usage = run_search(path, overrides, out / config.name)
    files["automc"] = out / config.name / "best/model.onnx"

    print("\n| Method | Test accuracy | Points lost | Speed-up | Size |\n|---|---|---|---|---|")
    for name, file in files.items():
        found = judge(folder, recipe / "baseline.onnx", file)
        lost, size = found["baseline_accuracy"] - found["accuracy"], found["bytes"] / 1000
        print(f"| {name} | {found['accuracy']:.2f} | {lost:.2f} | {found['speedup']:.2f}× | {size:.0f} kB |")

    summary = json.loads((out / config.name / "summary.json").read_text())
    best, baseline = summary["best"], summary["baseline"]
    policies = set()
    for line in (out / config.name / "trials.jsonl").read_text().splitlines():
        trial = json.loads(line)["trial"]
        if trial["number"] and trial["metrics"]:
            policies.add(json.dumps([trial["policy"]["layers"], trial["policy"]["removed_blocks"]]))
    print(
        f"\nsummary.json: {summary['status']}, test accuracy {best['test_score']:.2f}, {best['speedup']:.2f}×, "
        f"{best['macs'] / baseline['macs']:.1%} of the MACs, on {summary['hardware']}.\n"
        f"{len(policies)} distinct policies in {usage['seconds']:.0f} s and {usage['gigabytes']:.1f} GB."
    )


if __name__ == "__main__":
    main()
