#!/usr/bin/env python3
"""Every compression method on ResNet-20, judged by referee.py on the test set.

    methods.py FOLDER [--rows PATTERN] [--epochs 0.25]

The first rows get ten minutes each. The others all train for the same few examples, so that they compare.
"""

import json
from fnmatch import fnmatch
from pathlib import Path

from cifar import parser_for, run, trials_of
from referee import IMAGENET_MEAN, IMAGENET_STD, Classifier, accuracy, read_images, seconds, speedup

CONFIG = "resnet20_size"
TEN_MINUTES = {
    "bits4": "--bits 4",
    "bits2": "--bits 2",
    "sparsity75": "--sparsity 0.75 --bits 8",
}
BRIEF = {
    "float": "",
    **{
        f"prune-{method}": f"--prune 0.5 space.exclude=[conv1] methods.prune={method}"
        for method in ("magnitude", "reconstruct", "lasso", "proximal", "discrimination")
    },
    "two-of-four": "--sparsity 2:4 --bits 8",
    "activations4": "--bits 4 space.activation_bits=[4]",
    "channel2": "--bits 2",
    "tensor2": "--bits 2 methods.granularity=tensor",
    "buckets2": "--bits 2 methods.granularity=32",
    "codebook2": "--bits 2 methods.quantize=codebook",
    "labels2": "--bits 2 methods.distill=false",
    "uniform3": "--bits 3",
}
UNTRAINED = {"untrained3": "--bits 3"}


def search_bits(folder: Path, out: Path) -> None:
    """The policy that a search over bits alone finds, with no training, within the size of three bits everywhere."""
    size = run(folder, "apply", CONFIG, ["--bits", "3", "train.epochs=0", "data.test=null"], out / "untrained3")[
        "best"
    ]["size_bytes"]
    goal = json.dumps({"maximize": "score", "limits": {"size": size}})
    settings = [f"goal={goal}", "space.channels=false", "space.blocks=false", "search.trials=15", "train.epochs=0"]
    settings.append("data.test=null")
    run(folder, "search", CONFIG, settings, out / "untrained-searched")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", default="*", help="only those whose name matches")
    parser.add_argument("--epochs", type=float, default=0.25)
    parser.add_argument("--no-judge", action="store_true", help="only train, since timing needs a quiet machine")
    arguments = parser.parse_args()
    folder, out = arguments.folder, arguments.out
    budgets = {"search.time=10m": TEN_MINUTES, f"train.epochs={arguments.epochs}": BRIEF, "train.epochs=0": UNTRAINED}
    rows = {name: [*flags.split(), budget] for budget, group in budgets.items() for name, flags in group.items()}
    names = [name for name in (*rows, "untrained-searched") if fnmatch(name, arguments.rows)]
    for name in names:
        if name in rows:
            run(folder, "apply", CONFIG, [*rows[name], "data.test=null"], out / name)
        else:
            search_bits(folder, out)
    if arguments.no_judge:
        return

    images, labels = read_images(folder / "data/cifar10/test.parquet", IMAGENET_MEAN, IMAGENET_STD)
    baseline = Classifier(out / names[0] / "baseline/model.onnx")
    before = accuracy(baseline, images, labels)
    baseline_ms = 1000 * min(seconds(baseline, images[0]) for _ in range(100))
    print("\n| Row | Accuracy | Points lost | Size | Latency | Training |\n|---|---|---|---|---|---|")
    print(f"| original | {before:.2f} | | {baseline.bytes / 1000:.1f} kB | {baseline_ms:.2f} ms | |")
    for name in names:
        model = Classifier(out / name / "best/model.onnx")
        after, latency = accuracy(model, images, labels), baseline_ms / speedup(baseline, model, images[0], window=3)
        trained = [trial for trial in trials_of(out / name) if trial["examples"]]
        training = sum(trial["examples"] / trial["throughput"] for trial in trained)
        figures = f"{after:.2f} | {before - after:.2f} | {model.bytes / 1000:.1f} kB | {latency:.2f} ms"
        print(f"| {name} | {figures} | {training:.0f} core-seconds |", flush=True)


if __name__ == "__main__":
    main()
