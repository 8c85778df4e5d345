"""What the experiments share: running automc on CIFAR-10, and having referee.py judge a file."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from automc.config import load_config

HERE = Path(__file__).parent


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds weights/ and data/cifar10/; see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="what is here is not run again")
    return parser


def depth_of(config: str) -> int:
    return load_config(HERE / f"{config}.yaml").model.args["depth"]


def data_settings(folder: Path, config: str) -> list[str]:
    paths = {
        "model.weights": folder / f"weights/cifar_resnet{depth_of(config)}.th",
        "data.train": folder / "data/cifar10/train-*.parquet",
        "data.validation": folder / "data/cifar10/validation.parquet",
        "data.test": folder / "data/cifar10/test.parquet",
    }
    return [f"{key}={json.dumps(str(path))}" for key, path in paths.items()]


def run(folder: Path, command: str, config: str, arguments: list[str], out: Path, cache: Path | None = None) -> Any:
    """Returns summary.json, with what `_watch` saw as `usage`. A `cache` shares only the preparation."""
    record = out.with_name(f"{out.name}.json")
    if not record.exists():
        settings = [*data_settings(folder, config), f"output={json.dumps(str(out))}"]
        process = psutil.Popen(
            [sys.executable, "-m", "automc", command, HERE / f"{config}.yaml", *settings, *arguments],
            env=os.environ | {"AUTOMC_CACHE": str(cache or out.with_name(f"{out.name}.cache")), "AUTOMC_LEARN": "0"},
        )
        usage = _watch(process)
        if process.wait() not in (0, 3):
            raise SystemExit(f"automc failed, in {out}")
        record.write_text(json.dumps(usage))
    return json.loads((out / "summary.json").read_text()) | {"usage": json.loads(record.read_text())}


def _watch(driver: psutil.Popen) -> dict[str, float]:
    """Wall-clock time, peak memory with shared pages counted once, and the CPU time of all but Ray's workers."""
    started, peak = time.monotonic(), 0
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    while driver.poll() is None:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            family = [driver, *driver.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
            if any(each.name() == "raylet" for each in family):
                last |= {each.pid: sum(each.cpu_times()[:2]) for each in family if not each.name().startswith("ray::")}
                first.setdefault(driver.pid, last[driver.pid])
            driver.wait(5)
    plumbing = sum(last.values()) - sum(first.values())
    cores = len(psutil.Process().cpu_affinity())
    return {"seconds": time.monotonic() - started, "gigabytes": peak / 1e9, "plumbing": plumbing, "cores": cores}


def trials_of(out: Path) -> list[dict[str, Any]]:
    """In the order in which they finished, without the baseline."""
    records = (json.loads(line)["trial"] for line in (out / "trials.jsonl").read_text().splitlines())
    return list({trial["number"]: trial for trial in records if trial["number"]}.values())


def judge(folder: Path, baseline: Path, candidate: Path) -> dict[str, float]:
    record = candidate.parent.parent / f"{candidate.parent.name}.referee.json"
    if not record.exists():
        command = [HERE / "referee.py", baseline, candidate, "--data", folder / "data/cifar10/test.parquet"]
        record.write_bytes(subprocess.check_output([sys.executable, *command]))
    found = json.loads(record.read_text())
    return found | {"lost": found["baseline_accuracy"] - found["accuracy"], "kilobytes": found["bytes"] / 1000}
