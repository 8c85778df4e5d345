"""Imports ultralytics without its side effects. Importing this module takes seconds."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.models._adapter import import_extra
from automc.models.ultralytics._grid import expected_distances


@contextmanager
def _contained_import() -> Iterator[None]:
    """Contains the side effects of importing ultralytics.

    On import it looks up two hosts, turns on analytics, writes settings into the home folder and sets variables.
    """
    environment, save = dict(os.environ), torch.save
    with TemporaryDirectory() as settings, warnings.catch_warnings(), np.printoptions():
        defaults = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0", "YOLO_CONFIG_DIR": settings}
        os.environ.update(defaults | environment)
        try:
            yield
        finally:
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)
            torch.save = save


with _contained_import():
    import_extra("ultralytics", "ultralytics", "an ultralytics: model")
    from ultralytics.nn.modules import Detect, RepConv, RepVGGDW, v10Detect
    from ultralytics.nn.tasks import DetectionModel, torch_safe_load
    from ultralytics.utils import DEFAULT_CFG
    from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES, attempt_download_asset
    from ultralytics.utils.loss import v8DetectionLoss

__all__ = [
    "GITHUB_ASSETS_NAMES",
    "DetectionModel",
    "attempt_download_asset",
    "is_supported",
    "prepare",
    "torch_safe_load",
]


class YoloDetector(DetectionModel):
    """A `DetectionModel` that `prepare` has set up. A worker that unpickles one imports this module first."""

    def label_loss(self, predictions: dict[str, Any], labels: dict[str, Tensor]) -> Tensor:
        """The library's own loss with its default weights, as a mean over images."""
        criterion: Any = v8DetectionLoss(self)
        criterion.hyp = DEFAULT_CFG
        return criterion(tree_map(Tensor.float, predictions), labels)[0].sum() / len(predictions["scores"])


class _ExpectedDistance(nn.Module):
    """Stands in for the library's DFL module, which is a fixed convolution and would be compressed."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, logits: Tensor) -> Tensor:
        return expected_distances(logits, self.bins)


def is_supported(model: object) -> bool:
    """Whether it is a plain detector. The subclasses are for segments, poses, oriented boxes and open vocabularies."""
    return type(model) in (DetectionModel, YoloDetector) and type(model.model[-1]) in (Detect, v10Detect)  # type: ignore[attr-defined]


def prepare(model: Any) -> YoloDetector:
    """Leaves, in place, only what the model runs at inference, and has it give raw predictions for NMS."""
    head = model.model[-1]
    if head.end2end:
        head.cv2, head.cv3 = head.one2one_cv2, head.one2one_cv3
    head.one2one_cv2 = head.one2one_cv3 = None
    head.export, head.xyxy, head.shape = False, False, None
    if head.reg_max > 1:
        head.dfl = _ExpectedDistance(head.reg_max)
    for module in list(model.modules()):
        if isinstance(module, RepConv | RepVGGDW) and hasattr(module, "conv1"):
            fuse = module.fuse_convs if isinstance(module, RepConv) else module.fuse
            fuse()
            module.forward = module.forward_fuse  # type: ignore[method-assign]
    vars(model).pop("criterion", None)
    model.args = dict(getattr(model, "args", None) or {})
    model.__class__ = YoloDetector
    return model.float()
