"""Searches pretrained image classifiers, and has referee.py judge each winner beside the five-minute recipe's.

    vision_suite.py FOLDER [NAME ...] [--set search.time=10m]

A NAME is resnet18, lite0, efficientnet_b0, vit_tiny, yolo_bccd or efficientnet_b0_int8. Both files are timed against
the recipe's baseline.onnx, which is a plain export. The YOLO is judged against its own plain int8, on its test set. The
last is no search: it is untrained int8 with all 1,000 classes, judged against float on the validation set.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import referee
from models_and_tasks import AUTOMC, config_for, search

from automc.config import load_config

HERE = Path(__file__).parent
NAMES = ["resnet18", "lite0", "efficientnet_b0", "vit_tiny", "yolo_bccd", "efficientnet_b0_int8"]


def classifier_row(name: str, folder: Path, out: Path, settings: list[str]) -> dict[str, Any]:
    config, recipe = load_config(config_for(name, folder, out)), out / f"{name}.recipe"
    if not (recipe / "recipe.json").exists():
        command = [HERE / "quick_recipe.py", "image", config.model.args["name"], "--folder", folder, "--out", recipe]
        subprocess.run([sys.executable, *command], check=True)
    run = search(name, folder, out, settings)

    images, labels = referee.read_images(config.data.test, config.data.image.mean, config.data.image.std)
    labels = np.array([config.data.classes.index(label) for label in labels])
    theirs, ours = (
        referee.judge(recipe / "baseline.onnx", file, images, labels)
        for file in (recipe / "model.onnx", run / "best/model.onnx")
    )
    plain, baseline = (referee.Classifier(file) for file in (recipe / "baseline.onnx", run / "baseline/model.onnx"))
    summary = json.loads((run / "summary.json").read_text())
    our_int8 = referee.Classifier(run / summary["int8"]["path"] / "model.onnx")
    their_int8 = referee.Classifier(
        next(filter(Path.exists, (recipe / "224_dynamic.onnx", recipe / "224_MinMax.onnx")))
    )
    return {
        "name": name,
        "seconds": round(summary["seconds"]),
        "original accuracy": ours["baseline_accuracy"],
        "recipe": json.loads((recipe / "recipe.json").read_text())["chosen"],
        "recipe's speed-up": theirs["speedup"],
        "recipe's points lost": round(theirs["baseline_accuracy"] - theirs["accuracy"], 2),
        "settings": json.loads((run / "best/policy.json").read_text()).get("settings"),
        "speed-up": ours["speedup"],
        "points lost": round(ours["baseline_accuracy"] - ours["accuracy"], 2),
        "over the recipe": round(ours["speedup"] / theirs["speedup"], 3),
        "baseline's speed over the plain export's": round(referee.speedup(plain, baseline, images[0], window=5), 3),
        "int8's speed over ONNX Runtime's": round(referee.speedup(their_int8, our_int8, images[0], window=5), 3),
    }


def yolo_row(folder: Path, out: Path, settings: list[str]) -> dict[str, Any]:
    if not (out / "yolo/best.pt").exists():
        subprocess.run([sys.executable, HERE / "train_yolo.py", folder / "data/bccd", out / "yolo"], check=True)
    summary = json.loads((search("yolo_bccd", folder, out, settings) / "summary.json").read_text())
    scores = {f"{name} test mAP": round(summary[name]["test_score"], 2) for name in ("baseline", "int8", "best")}
    over_int8 = round(summary["best"]["speedup"] / summary["int8"]["speedup"], 3)
    return {"name": "yolo_bccd", "speed-up": summary["best"]["speedup"], "over int8": over_int8} | scores


def int8_row(name: str, folder: Path, out: Path) -> dict[str, Any]:
    path, run = config_for(name, folder, out), out / name
    if not (run / "best").exists():
        subprocess.run([*AUTOMC, "apply", path, "--bits", "8", f"output={run}"], check=True)
    data = load_config(path).data
    images, labels = referee.read_images(data.validation, data.image.mean, data.image.std)
    return {"name": name} | referee.judge(run / "baseline/model.onnx", run / "best/model.onnx", images, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds data/ and weights/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--set", nargs="*", default=[], help="overrides")
    parser.add_argument("--out", type=Path, default=Path("runs/vision"), help="what is here is not searched again")
    args = parser.parse_args()
    folder, out, gains = args.folder.resolve(), args.out.resolve(), []
    out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        if name == "yolo_bccd":
            row = yolo_row(folder, out, args.set)
        elif name.endswith("_int8"):
            row = int8_row(name, folder, out)
        else:
            row = classifier_row(name, folder, out, args.set)
        print(json.dumps(row), flush=True)
        if "over the recipe" in row:
            gains.append(row["over the recipe"])
    if gains:
        print(json.dumps({"geometric mean over the recipe": round(geometric_mean(gains), 3)}))


if __name__ == "__main__":
    main()
