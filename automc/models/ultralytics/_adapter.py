from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import InputError, first_line
from automc.models._adapter import BuildOptions, BuiltModel, ModelAdapter, is_library_instance
from automc.models.ultralytics._grid import Grid

_DEFAULT_SIZE = 640


class UltralyticsAdapter(ModelAdapter):
    """A YOLO detector. Its file has the names, the layout and the metadata of the library's own export."""

    task = "detection"
    nms_iou = 0.7
    # Given a free batch, `ultralytics.YOLO` takes the height and the width for free too.
    free_batch = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.class_count = model.model[-1].nc
        names = tuple(str(model.names[label]) for label in range(len(model.names)))
        # A model that was never given names has its labels' numbers.
        self.class_names = None if names == tuple(map(str, range(len(names)))) else names

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return is_library_instance(model, "automc.models.ultralytics._library", "YoloDetector")

    @staticmethod
    def build(name: str, options: BuildOptions, /, **args: Any) -> BuiltModel:
        from automc.models.ultralytics import _library

        if name.endswith((".yaml", ".yml")):
            model = _library.DetectionModel(name, verbose=False, **args)
            if options.download:
                raise InputError(f"model.source: {name} is an architecture without weights. Name a trained .pt file")
            return BuiltModel(model)
        if args:
            raise InputError(f"model.args: a trained YOLO takes no arguments, but has {', '.join(args)}")
        file = _checkpoint_file(name)
        try:
            # A checkpoint is a pickle. This rebuilds only the library's and torch's own layers.
            checkpoint, _ = _library.torch_safe_load(file, safe_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(f"model.source: {file} is no ultralytics checkpoint: {first_line(error)}") from None
        model = checkpoint.get("ema") or checkpoint.get("model")
        if not isinstance(model, nn.Module):
            raise InputError(f"model.source: {file} holds no model. Give a state dict as model.weights, beside a .yaml")
        vars(model)["args"] = checkpoint.get("train_args") or {}
        return BuiltModel(model.float())

    @staticmethod
    def adopt(model: Any, args: dict[str, Any]) -> nn.Module:
        from automc.models.ultralytics import _library

        if not _library.is_supported(model):
            raise InputError(
                f"model.source: of ultralytics' models, YOLO detectors are supported, not a {type(model).__name__}"
            )
        return _library.prepare(model)

    def image_settings(self) -> dict[str, Any]:
        size = self.model.args.get("imgsz") or _DEFAULT_SIZE
        channels = self.model.yaml.get("channels", 3)
        return {"size": size if isinstance(size, int) else max(size), "channels": channels, "resize": "letterbox"}

    def training_outputs(self, inputs: Tensor) -> list[Tensor]:
        """The head's logits for the boxes' sides and for the classes, each [batch, values, cells]."""
        predictions = self._head_predictions(inputs)
        return [predictions["boxes"], predictions["scores"]]

    def training_outputs_and_loss(self, images: Tensor, labels: dict[str, Tensor]) -> tuple[list[Tensor], Tensor]:
        """`training_outputs`, and the library's loss for `labels` in its own layout."""
        predictions = self._head_predictions(images)
        with torch.autocast(images.device.type, enabled=False):
            return [predictions["boxes"], predictions["scores"]], self.model.label_loss(predictions, labels)

    def file_outputs(self, inputs: Tensor) -> list[Tensor]:
        return [self.model(inputs)[0]]

    def _head_predictions(self, images: Tensor) -> dict[str, Any]:
        found = self.model(images)
        return found if isinstance(found, dict) else found[1]  # In eval mode the decoded boxes come first.

    def decoder(self, batch: Tensor) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
        return self.grid(batch).decode

    def grid(self, batch: Tensor) -> Grid:
        return Grid(batch.shape[2], batch.shape[3], tuple(self.model.stride.tolist()))

    def input_names(self, batch: Any) -> list[str]:
        return ["images"]

    def output_names(self, count: int) -> list[str]:
        return ["output0"]

    def metadata(self, batch: Tensor) -> dict[str, str]:
        count, channels, height, width = batch.shape
        values = {
            "task": "detect",
            "stride": int(self.model.stride.max()),
            "batch": count,
            "channels": channels,
            "imgsz": [height, width],
            "names": dict(enumerate(self.class_names or map(str, range(self.model.model[-1].nc)))),
            "end2end": False,
            "license": "AGPL-3.0",
        }
        return {key: str(value) for key, value in values.items()}


def _checkpoint_file(name: str) -> str:
    """A file of the user's, or else one of the library's published models, which is downloaded beside torchvision's."""
    from automc.models.ultralytics import _library

    if Path(name).is_file():
        return str(Path(name).absolute())
    published = name if name.endswith(".pt") else f"{name}.pt"
    if published not in _library.GITHUB_ASSETS_NAMES:
        raise InputError(
            f"model.source: {name} is neither a file nor a model that ultralytics publishes, such as yolo11n"
        )
    return _library.attempt_download_asset(Path(torch.hub.get_dir()) / "checkpoints" / published, progress=False)
