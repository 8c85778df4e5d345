"""Shows that searches keep to their time and memory on deep, large and slow models, and how soon int8 is in hand.

    time_and_memory.py FOLDER [NAME ...]

A NAME is structure, minilm, deep, large or vit_tiny. Every run starts from a cold cache.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from models_and_tasks import AUTOMC, config_for

SECONDS = {"deep": 120, "large": 180, "vit_tiny": 180}
IMPORTS = (
    "import automc.engine._search, automc.engine.cluster._phases, psutil; print(psutil.Process().memory_info().rss)"
)


def watch(arguments: list[Any], run: Path) -> dict[str, float]:
    """A command's seconds, those until its first trial's file, its longest silence, and its own peak memory."""
    cache, log = run.with_name(f"{run.name}.cache"), run.with_name(f"{run.name}.log")
    for folder in (run, cache):
        shutil.rmtree(folder, ignore_errors=True)
    found = {"longest silence": 0.0, "driver's peak MB": 0.0}
    started = heard = time.monotonic()
    with log.open("w") as output:
        environment, written = os.environ | {"AUTOMC_CACHE": str(cache)}, 0
        driver = psutil.Popen([*AUTOMC, *arguments, f"output={run}"], stdout=output, stderr=output, env=environment)
        while driver.poll() is None:
            now = time.monotonic()
            if (size := log.stat().st_size) > written:
                heard, written = now, size
            found["longest silence"] = max(found["longest silence"], now - heard)
            if (run / "front/trial-1").exists():
                found.setdefault("seconds to the first file", now - started)
            with suppress(OSError, IndexError):  # It has just ended.
                kilobytes = Path(f"/proc/{driver.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                found["driver's peak MB"] = int(kilobytes) * 1024 / 1e6
            time.sleep(0.1)
    if driver.returncode not in (0, 3):
        raise SystemExit(f"automc failed: see {log}")
    return {name: round(value, 1) for name, value in (found | {"seconds": time.monotonic() - started}).items()}


def search_row(name: str, folder: Path, out: Path) -> dict[str, Any]:
    row: dict[str, Any] = {"search.time": SECONDS[name]}
    row |= watch(["search", config_for(name, folder, out), f"search.time={SECONDS[name]}s"], out / name)
    summary = json.loads((out / name / "summary.json").read_text())
    for model in ("int8", "best"):
        lost = summary["baseline"]["score"] - summary[model]["score"]
        row |= {f"{model} speed-up": round(summary[model]["speedup"], 2), f"{model} points lost": round(lost, 2)}
    if name == "large":
        imports = int(subprocess.check_output([sys.executable, "-c", IMPORTS]))
        row["peak beyond imports, in models"] = round(
            (row["driver's peak MB"] * 1e6 - imports) / (4 * summary["baseline"]["params"]), 2
        )
    return row | {"trials": sum(summary["trials"].values())}


def minilm_row(folder: Path, out: Path) -> dict[str, Any]:
    row = watch(["apply", config_for("minilm", folder, out), "--bits", "8", "train.epochs=0"], out / "minilm")
    return row | {"MB": round((out / "minilm/best/model.onnx").stat().st_size / 1e6, 2)}


def structure_row() -> dict[str, float]:
    import torch
    from tasks import growth

    from automc.graph import analyse

    def seconds(layers: int) -> float:
        model, started = growth.deep(layers // 2 - 1).eval(), time.perf_counter()
        analyse(model, torch.randn(2, 3, 4, 4))
        return time.perf_counter() - started

    few, many = (min(seconds(layers) for _ in range(3)) for layers in (30, 300))
    return {"seconds for 30 layers": round(few, 3), "for 300": round(many, 3), "ratio": round(many / few, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds data/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", default=["structure", "minilm", *SECONDS])
    parser.add_argument("--out", type=Path, default=Path("runs/time_and_memory"))
    args = parser.parse_args()
    folder, out = args.folder.resolve(), args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        if name == "structure":
            row = structure_row()
        elif name == "minilm":
            row = minilm_row(folder, out)
        else:
            row = search_row(name, folder, out)
        print(json.dumps({"name": name} | row), flush=True)


if __name__ == "__main__":
    main()
