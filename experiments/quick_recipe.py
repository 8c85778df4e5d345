"""What an engineer does in five minutes with ONNX Runtime's own quantizer, and no training.

    quick_recipe.py image tf_efficientnet_lite0 --out DIR --folder FOLDER
    quick_recipe.py text sentence-transformers/all-MiniLM-L6-v2 --out DIR

Both write DIR/baseline.onnx, a plain float export, and DIR/model.onnx. For a timm model, that is the fastest of float,
static int8 and dynamic int8, at 224, 192, 160 and 128 pixels, that stays within --max-drop on Imagenette's validation
set. For a Hugging Face text encoder it is dynamic int8, by channel.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "tasks"))

import referee  # First, because it turns ONNX Runtime's telemetry off.

# isort: split
import numpy as np
import torch
from onnxruntime import quantization as ortq

SIZES = (224, 192, 160, 128)
SCREENING_IMAGES = 200


class Calibration(ortq.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._feeds = ({"input": image[None]} for image in images)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def candidates(model: torch.nn.Module, size: int, train: np.ndarray, folder: Path) -> Iterator[Path]:
    if is_transformer := hasattr(model, "set_input_size"):
        model.set_input_size(img_size=size)
    plain, tidy = folder / f"{size}_float.onnx", folder / "tidy.onnx"
    torch.onnx.export(
        model, torch.zeros(1, 3, size, size), plain, input_names=["input"], dynamo=False, opset_version=18
    )
    yield plain
    ortq.quant_pre_process(plain, tidy, skip_symbolic_shape=True)
    if any(isinstance(module, torch.nn.LayerNorm) for module in model.modules()):
        ortq.quantize_dynamic(
            tidy, file := folder / f"{size}_dynamic.onnx", op_types_to_quantize=["MatMul"], per_channel=True
        )
        yield file
    for method, count in () if is_transformer else (("MinMax", 64), ("Percentile", 8)):
        ortq.quantize_static(
            tidy,
            file := folder / f"{size}_{method}.onnx",
            Calibration(referee.resized(train[:count], size)),
            per_channel=True,
            activation_type=ortq.QuantType.QUInt8,
            calibrate_method=ortq.CalibrationMethod[method],
            extra_options={"CalibPercentile": 99.99},
        )
        yield file


def image_recipe(name: str, data: Path, folder: Path, max_drop: float) -> dict:
    from imagenette import CLASSES, ten_class_net

    model = ten_class_net(name, str(data / "weights"))
    scaling = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    train, _ = referee.read_images(data / "data/imagenette/train.parquet", *scaling)
    images, labels = referee.read_images(data / "data/imagenette/validation.parquet", *scaling)
    order = np.random.default_rng(0).permutation(len(images))
    train, images, labels = (
        train[order[:64]],
        images[order],
        np.array([CLASSES.index(label) for label in labels[order]]),
    )
    files = [file for size in SIZES for file in candidates(model, size, train, folder)]
    shutil.copy(files[0], folder / "baseline.onnx")
    models = {file: referee.Classifier(file) for file in files}
    speedups = {file: referee.speedup(models[files[0]], models[file], images[0], window=1) for file in files}
    floor = referee.accuracy(models[files[0]], images, labels) - max_drop
    for file in sorted(files, key=speedups.get, reverse=True):
        hopeless = referee.accuracy(models[file], images[:SCREENING_IMAGES], labels[:SCREENING_IMAGES]) < floor - 3
        if not hopeless and (score := referee.accuracy(models[file], images, labels)) >= floor:
            break
    shutil.copy(file, folder / "model.onnx")
    return {
        "chosen": file.stem,
        "validation_drop": round(floor + max_drop - score, 2),
        "mean": scaling[0],
        "std": scaling[1],
    }


class Positional(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> tuple:
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        return tuple(value for key, value in outputs.items() if key != "pooler_output")


def text_recipe(name: str, folder: Path) -> dict:
    import transformers

    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(name, attn_implementation="eager").eval()
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        ["A short one.", "A rather longer one, too."], padding=True, return_tensors="pt"
    )
    names = [key for key in batch if key != "token_type_ids" or hasattr(model.config, "type_vocab_size")]
    torch.onnx.export(
        Positional(model, names).eval(),
        tuple(batch[key] for key in names),
        folder / "baseline.onnx",
        input_names=names,
        output_names=[key for key in model(**{key: batch[key] for key in names}) if key != "pooler_output"],
        dynamic_axes={key: {0: "batch", 1: "length"} for key in names},
        dynamo=False,
        opset_version=18,
    )
    ortq.quantize_dynamic(folder / "baseline.onnx", folder / "model.onnx", per_channel=True)
    return {"chosen": "dynamic", "architecture": architecture}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("image", "text"))
    parser.add_argument("name")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--folder", type=Path, help="holds data/imagenette/; see docs/benchmarks.md")
    parser.add_argument("--max-drop", type=float, default=2.0)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    made = (
        image_recipe(args.name, args.folder, args.out, args.max_drop)
        if args.kind == "image"
        else text_recipe(args.name, args.out)
    )
    (args.out / "recipe.json").write_text(json.dumps(made))
    print(json.dumps(made))
