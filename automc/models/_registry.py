"""The model families, and calling a model through its family's adapter."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from automc.models._adapter import ModelAdapter
from automc.models._timm import TimmAdapter
from automc.models._torchvision import TorchvisionAdapter
from automc.models._torchvision_detectors import TorchvisionDetectorAdapter
from automc.models.huggingface import HEADS, HuggingFaceAdapter
from automc.models.onnx_files import OnnxAdapter
from automc.models.ultralytics import UltralyticsAdapter

SOURCES: dict[str, type[ModelAdapter]] = {
    "timm": TimmAdapter,
    "torchvision": TorchvisionAdapter,
    "hf": HuggingFaceAdapter,
    "ultralytics": UltralyticsAdapter,
    "onnx": OnnxAdapter,
}
"""The adapter that builds the models of each prefix of `model.source`."""

_FAMILIES: tuple[type[ModelAdapter], ...] = (
    TorchvisionDetectorAdapter,
    UltralyticsAdapter,
    OnnxAdapter,
    *HEADS.values(),
    ModelAdapter,
)
"""The adapters of built models. The first that accepts a model serves it."""


def adapter_of(model: nn.Module) -> ModelAdapter:
    return next(family(model) for family in _FAMILIES if family.accepts(model))


def forward(model: nn.Module, inputs: Any, features: Iterable[str] = ()) -> list[Tensor]:
    """A model's training outputs for a batch, followed by the outputs of the modules named in `features`."""
    with watching(model, features) as seen:
        outputs = adapter_of(model).training_outputs(inputs)
    return outputs + list(seen.values())


def predict(model: nn.Module, inputs: Any) -> list[Tensor]:
    """What the model's exported file gives for a batch."""
    return adapter_of(model).file_outputs(inputs)


@contextmanager
def watching(model: nn.Module, modules: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that holds the latest output of each of the named modules."""
    seen: dict[str, Tensor] = {}

    def record(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        seen[name] = output

    with ExitStack() as hooks:
        for name in modules:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name)))
        yield seen
