"""Searches other models and tasks, and times each result beside its float original and ONNX Runtime's own int8.

    models_and_tasks.py FOLDER NAME ... [--set search.time=10m]

A NAME is a config in experiments/tasks.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

CONFIGS = Path(__file__).parent / "tasks"
AUTOMC = [sys.executable, "-m", "automc"]


def split_coco(folder: Path, out: Path) -> None:
    whole = json.loads((folder / "data/coco_val128/annotations.json").read_text())
    for name, images in (("first", whole["images"][:64]), ("second", whole["images"][64:])):
        ids = {image["id"] for image in images}
        boxes = [box for box in whole["annotations"] if box["image_id"] in ids]
        (out / f"coco_{name}.json").write_text(json.dumps(whole | {"images": images, "annotations": boxes}))


def split_faces(folder: Path, out: Path) -> None:
    for name, people in (("train", range(1, 23)), ("validation", range(23, 31)), ("test", range(31, 41))):
        for person in people:
            shutil.copytree(folder / f"data/orl_faces/s{person}", out / f"orl/{name}/s{person}", dirs_exist_ok=True)


def config_for(name: str, folder: Path, out: Path) -> Path:
    """A copy of a config in experiments/tasks, with its folders filled in."""
    if prepare := {"fastestdet_coco": split_coco, "embedding_orl": split_faces}.get(name):
        prepare(folder, out)
    shutil.copytree(CONFIGS, out / "configs", ignore=shutil.ignore_patterns("*.yaml"), dirs_exist_ok=True)
    config, text = out / f"configs/{name}.yaml", (CONFIGS / f"{name}.yaml").read_text()
    config.write_text(text.replace("FOLDER/", f"{folder}/").replace("OUT/", f"{out}/"))
    return config


def search(name: str, folder: Path, out: Path, settings: list[str]) -> Path:
    """From a cold cache."""
    command = [*AUTOMC, "search", config_for(name, folder, out), f"output={out / name}", *settings]
    if subprocess.run(command, env=os.environ | {"AUTOMC_CACHE": str(out / f"{name}.cache")}).returncode not in (0, 3):
        raise SystemExit(f"automc failed, in {out / name}")
    return out / name


class Noise(CalibrationDataReader):
    """The file is only timed, and its ranges do not change its speed."""

    def __init__(self, file: Path) -> None:
        (value,) = onnx.load(file).graph.input
        shape = [axis.dim_value or 1 for axis in value.type.tensor_type.shape.dim]
        self._batches = iter([{value.name: np.random.default_rng(0).random(shape, np.float32)}])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def int8_alone(run: Path) -> Path:
    original, file = run / "baseline/model.onnx", run.with_name(f"{run.name}.int8.onnx")
    if (run / "best/tokenizer.json").exists():
        quantize_dynamic(original, file)
    else:
        quantize_static(original, file, Noise(original), per_channel=True, activation_type=QuantType.QUInt8)
    return file


def row(run: Path, with_int8: bool) -> dict[str, Any]:
    summary = json.loads((run / "summary.json").read_text())
    baseline, best = summary["baseline"], summary["best"]
    key = "score" if best["test_score"] is None else "test_score"
    found = {"name": run.name, "seconds": summary["seconds"], "judged by": key, "baseline": baseline[key]}
    found |= {"best": best[key], "smaller": baseline["size_bytes"] / best["size_bytes"], "speedup": best["speedup"]}
    if with_int8:
        files = [run / "best/model.onnx", run / "baseline/model.onnx", int8_alone(run)]
        shapes = json.loads((run / "best/manifest.json").read_text())["inputs"]
        options = [
            f"--shape={name}={text.partition('[')[2][:-1].replace(' ', '')}"
            for name, text in (shapes.items() if isinstance(shapes, dict) else ())
        ]
        _, original, int8 = json.loads(subprocess.check_output([*AUTOMC, "bench", *files, *options, "--json"]))
        found |= {"speedup, timed again": 1 / original["speedup"], "over int8 alone": 1 / int8["speedup"]}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds data/ and weights/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--set", nargs="*", default=[], help="overrides")
    parser.add_argument("--out", type=Path, default=Path("runs/tasks"), help="what is here is not searched again")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        run = search(name, args.folder.resolve(), args.out.resolve(), args.set)
        print(json.dumps(row(run, name in ("distilbert_sst2", "fastestdet_coco"))), flush=True)


if __name__ == "__main__":
    main()
