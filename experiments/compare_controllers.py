#!/usr/bin/env python3
"""The controllers against the solver alone, on the test results of whole searches, which run side by side.

    compare_controllers.py FOLDER [--time 10m resnet20_macs=20m] [--models ...] [--controllers ...] [--seeds 3]
                           [--searches-per-core 1]

The searches run seed by seed, and the same command goes on where it stopped. `--table` only prints what has finished.
They share the measurements of preparing, which are made first, and learn nothing from each other.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import exp, log
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean
from typing import Any

from cifar import HERE, data_settings, parser_for
from models_and_tasks import config_for

# What each model's goal wants less of.
MEASURES = {"resnet20_macs": "points lost", "letter_macs": "thousand MACs", "yeast_multilabel": "kB"}


@dataclass(frozen=True)
class Search:
    """One run of `automc search`."""

    arguments: tuple[str, ...]
    out: Path

    def summary(self) -> dict[str, Any] | None:
        """None until it has finished."""
        path = self.out / "summary.json"
        summary = json.loads(path.read_text()) if path.exists() else {}
        return summary if summary.get("status") in ("met", "unmet") else None

    def run(self, free_cores: SimpleQueue[int]) -> None:
        if self.summary():
            return
        core, out = free_cores.get(), self.out
        command = ["taskset", "-c", str(core), sys.executable, "-m", "automc", "search", *self.arguments]
        variables = {"AUTOMC_CACHE": str(out.parent / "cache"), "AUTOMC_LEARN": "0"}
        with out.with_name(f"{out.name}.log").open("a") as file:
            # Linux shares a core equally between sessions, whatever their processes' number and priority.
            ended = subprocess.run(
                [*command, f"output={json.dumps(str(out))}"],
                env=os.environ | variables,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        free_cores.put(core)
        print(out.name, "finished" if ended.returncode in (0, 3) else f"failed: see {file.name}", flush=True)


def plan(model: str, seed: int, arguments: argparse.Namespace) -> tuple[Search, dict[str, Search]]:
    """A search that only prepares, and then each controller's."""
    folder, out = arguments.folder.resolve(), arguments.out.resolve()
    if model == "resnet20_macs":
        common = (str(HERE / f"{model}.yaml"), *data_settings(folder, model))
        first = Search((*common, "search.trials=1", "train.epochs=0"), out / f"{model}-prepared")
    else:
        # The seed draws the validation set, so each has a baseline of its own.
        common = (str(config_for(model, folder, out)),)
        first = Search((*common, f"seed={seed}", "search.trials=1"), out / f"{model}-{seed}-pretrained")
        common += ("pretrain=null", f"model.weights={json.dumps(str(first.out / 'baseline/model.safetensors'))}")
    times = {name: time for name, _, time in (each.rpartition("=") for each in arguments.time)}
    time = times.get(model, times.get("", "10m"))
    common += (f"seed={seed}", f"search.time={time}")
    return first, {
        name: Search((*common, f"search.controller={name}"), out / f"{model}-{time}-{seed}-{name}")
        for name in arguments.controllers
    }


def result(model: str, summary: dict[str, Any]) -> tuple[float, float]:
    """The model's measure, and the points lost on the test set."""
    best = summary["best"]
    lost = summary["baseline"]["test_score"] - best["test_score"]
    measures = {"points lost": lost, "thousand MACs": best["macs"] / 1000, "kB": best["size_bytes"] / 1000}
    return measures[MEASURES[model]], lost


def print_table(searches: dict[str, list[dict[str, Search]]], controllers: list[str]) -> None:
    """Only seeds that every controller has finished count, so that the columns compare."""
    print("\n| Model | Seeds |", " | ".join(f"`{name}`" for name in controllers), "|")
    print("|---|---|" + "---|" * len(controllers))
    shares = []
    for model, by_seed in searches.items():
        summaries = ([search.summary() or {} for search in each.values()] for each in by_seed)
        rows = [[result(model, each) for each in row] for row in summaries if all(each.get("best") for each in row)]
        if not rows:
            continue
        cells, means = [], []
        for column in zip(*rows, strict=True):
            measures, lost = zip(*column, strict=True)
            means.append(fmean(measures))
            cells.append(f"{means[-1]:.2f} ({min(measures):.2f} to {max(measures):.2f})")
            if MEASURES[model] != "points lost":
                cells[-1] += f", losing {fmean(lost):.2f}"
        print(f"| {model}: {MEASURES[model]} | {len(rows)} |", " | ".join(cells), "|")
        if min(means) > 0:
            shares.append([log(mean / means[0]) for mean in means])
    overall = (f"{exp(fmean(column)):.2f}" for column in zip(*shares, strict=True))
    print(f"| Over `{controllers[0]}`: the geometric mean of {len(shares)} | |", " | ".join(overall), "|")


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(out=Path("runs/controllers"))
    parser.add_argument("--models", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--controllers", nargs="+", default=["solver", "random", "tpe", "ddpg"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--time", nargs="+", default=["10m"], help="for every model, or as MODEL=TIME")
    parser.add_argument("--searches-per-core", type=int, default=1)
    parser.add_argument("--table", action="store_true", help="run nothing")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    plans = [{model: plan(model, seed, arguments) for model in arguments.models} for seed in range(arguments.seeds)]
    if not arguments.table:
        free_cores: SimpleQueue[int] = SimpleQueue()
        for core in sorted(os.sched_getaffinity(0)) * arguments.searches_per_core:
            free_cores.put(core)
        preparing = dict.fromkeys(first for by_model in plans for first, _ in by_model.values())
        compared = [search for by_model in plans for _, searches in by_model.values() for search in searches.values()]
        with ThreadPoolExecutor(free_cores.qsize()) as pool:
            for searches in (preparing, compared):
                list(pool.map(lambda search: search.run(free_cores), searches))
    print_table({model: [each[model][1] for each in plans] for model in arguments.models}, arguments.controllers)


if __name__ == "__main__":
    main()
