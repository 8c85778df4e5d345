"""Searches ResNet-20 for each runtime, and times each winner, and the float original, on all three."""

import json
import subprocess
import sys

from cifar import parser_for, run

RUNTIMES = ("onnxruntime", "openvino", "litert")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--time", default="10m", help="for each search")
    args = parser.parse_args()
    files = {"float": args.out / f"{RUNTIMES[0]}/baseline/model.onnx"}
    for runtime in RUNTIMES:
        settings = [f"target.runtime={runtime}", f"search.time={args.time}"]
        summary = run(args.folder, "search", "resnet20_latency", settings, args.out / runtime)
        files[runtime] = args.out / runtime / "best/model.onnx"
        print(runtime, "test accuracy", summary["baseline"]["test_score"], "to", summary["best"]["test_score"])
    for runtime in RUNTIMES:
        command = [sys.executable, "-m", "automc", "bench", *files.values(), "--runtime", runtime, "--json"]
        print("on", runtime, json.dumps(dict(zip(files, json.loads(subprocess.check_output(command)), strict=True))))


if __name__ == "__main__":
    main()
