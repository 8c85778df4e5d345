"""Searches pretrained text encoders, and judges each winner beside the five-minute recipe's dynamic int8.

    text_suite.py FOLDER [NAME ...] [--set search.time=10m]

A NAME is minilm, distilbert_sst2, ner or squad. The files are timed on one thread, one text at a time, on texts from
all over the data. The last line times DistilBERT's int8 on OpenVINO, against its float.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from embedding_referee import Encoder
from models_and_tasks import config_for, search
from tokenizers import Tokenizer

from automc.config import load_config

HERE = Path(__file__).parent
NEEDED_OVER_INT8 = {"minilm": 2.5, "distilbert_sst2": 2.4, "ner": 1.8, "squad": 1.2}
MOST_LOST_ON_STS, NEEDED_ON_OPENVINO = 2.0, 2.0
TIMED_TEXTS, TIMING_SECONDS = 16, 15


def texts_of(name: str, data: Path) -> list[Any]:
    if name == "ner":
        sentences = (data / "wnut17/dev.conll").read_text().strip().split("\n\n")
        return [" ".join(line.split("\t")[0] for line in sentence.splitlines()) for sentence in sentences]
    if name == "squad":
        articles = json.loads((data / "xquad/xquad.en.json").read_text())["data"]
        paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
        return [(each["question"], paragraph["context"]) for paragraph in paragraphs for each in paragraph["qas"]]
    if name == "minilm":
        return [row["sentence1"] for row in csv.DictReader((data / "stsb/test.csv").read_text().splitlines())]
    return [line.split("\t")[0] for line in (data / "sst2/dev.tsv").read_text().splitlines()[1:]]


def seconds_of(files: list[Path], tokenizer: Path, texts: list[Any]) -> np.ndarray:
    """Each file's time for the same texts, in the quietest of many rounds."""
    encode = Tokenizer.from_file(str(tokenizer))
    encode.no_padding()
    timed = encode.encode_batch(texts[:: len(texts) // TIMED_TEXTS])
    encoders, rounds, end = [Encoder(file) for file in files], [], time.monotonic() + TIMING_SECONDS
    while len(rounds) < 3 or time.monotonic() < end:
        rounds.append([encoder.seconds(timed) for encoder in encoders])
    return np.quantile(rounds, 0.02, axis=0)


def row(name: str, folder: Path, out: Path, settings: list[str]) -> dict[str, Any]:
    checkpoint = load_config(config_for(name, folder, out)).model.source.removeprefix("hf:")
    recipe = out / f"{name}.recipe"
    if not (recipe / "recipe.json").exists():
        subprocess.run([sys.executable, HERE / "quick_recipe.py", "text", checkpoint, "--out", recipe], check=True)
    run = search(name, folder, out, settings)

    files = [recipe / "baseline.onnx", recipe / "model.onnx", run / "best/hf/onnx/model.onnx"]
    plain, theirs, ours = seconds_of(files, run / "best/tokenizer.json", texts_of(name, folder / "data"))
    summary = json.loads((run / "summary.json").read_text())
    found = {
        "name": name,
        "seconds": round(summary["seconds"]),
        "status": summary["status"],
        f"original {summary['metric']}": round(summary["baseline"]["score"], 2),
        summary["metric"]: round(summary["best"]["score"], 2),
        "recipe's speed-up": round(plain / theirs, 2),
        "speed-up": round(plain / ours, 2),
        "over the recipe": round(theirs / ours, 2),
        "needed": NEEDED_OVER_INT8[name],
        "recipe's bytes": files[1].stat().st_size,
        "bytes": files[2].stat().st_size,
    }
    is_accurate = summary["status"] == "met"
    if name == "minilm":
        command = [sys.executable, HERE / "embedding_referee.py", checkpoint, folder / "data/stsb/test.csv", *files]
        original, _, best = map(json.loads, subprocess.check_output(command).splitlines())
        found |= {"lost on STS": round(original["spearman"] - best["spearman"], 2), "neighbours": best["neighbours"]}
        is_accurate = found["lost on STS"] <= MOST_LOST_ON_STS
    is_faster = bool(theirs / ours >= NEEDED_OVER_INT8[name])
    return found | {"passes": is_accurate and is_faster and found["bytes"] < found["recipe's bytes"]}


def openvino_row(folder: Path, out: Path) -> dict[str, Any]:
    config, run = config_for("distilbert_sst2", folder, out), out / "distilbert_openvino"
    if not (run / "best").exists():
        settings = ["--bits", "8", "train.epochs=0", "target.runtime=openvino", f"output={run}"]
        subprocess.run([sys.executable, "-m", "automc", "apply", config, *settings], check=False)
    summary = json.loads((run / "summary.json").read_text())
    speedup, lost = summary["best"]["speedup"], summary["baseline"]["score"] - summary["best"]["score"]
    figures = {"speed-up": round(speedup, 2), "needed": NEEDED_ON_OPENVINO, "points lost": round(lost, 2)}
    return {"name": run.name, **figures, "passes": speedup >= NEEDED_ON_OPENVINO}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds data/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", default=list(NEEDED_OVER_INT8))
    parser.add_argument("--set", nargs="*", default=[], help="overrides")
    parser.add_argument("--out", type=Path, default=Path("runs/text"), help="what is here is not searched again")
    args = parser.parse_args()
    folder, out = args.folder.resolve(), args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        print(json.dumps(row(name, folder, out, args.set)), flush=True)
    if "distilbert_sst2" in args.names:
        print(json.dumps(openvino_row(folder, out)))


if __name__ == "__main__":
    main()
