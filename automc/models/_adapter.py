"""The interface between automc and a family of models, and its implementation for any plain `nn.Module`."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from automc.core import InputError

Preprocess = Callable[[Image, dict[str, Any]], Tensor]
"""The model's input that automc makes of a picture, given values for `data.image`."""


class UnknownPreprocessing(InputError):
    """A model's published preprocessing cannot be written as `data.image`."""


@dataclass(frozen=True)
class BuildOptions:
    """What the rest of a config means for how a library's model is built."""

    download: bool = True
    """Whether the model comes with its pretrained weights."""
    task: str | None = None
    """The built-in task that the user named, if any."""
    trains_new_weights: bool = False
    """Whether the user asked for training, so that a checkpoint need not supply every weight."""


@dataclass(frozen=True)
class BuiltModel:
    """A model, and what its library chose while building it."""

    model: nn.Module
    chosen_args: dict[str, Any] = field(default_factory=dict)
    """The arguments, besides the user's, that build the same architecture again without a download."""
    new_weights: tuple[str, ...] = ()
    """The weights that the checkpoint did not supply, and that are therefore random."""


class ModelAdapter:
    """How one family of models is built, called for training and exported. This base serves any plain module."""

    task: str | None = None
    """The task that the model implies, which is the default for the config's `task`."""
    class_count: int | None = None
    """A detector's number of classes, with the background if it has one."""
    class_names: tuple[str, ...] | None = None
    """The names that the model gives its classes, in the order of its outputs."""
    nms_iou: float | None = None
    """The default for `model.nms_iou`."""
    free_batch = True
    """Whether an exported file can take a batch of any size."""
    has_own_names = False
    """Whether its outputs' names stand, even for a task that would name them."""
    may_branch = True
    """Whether Python code of the user's may choose a path by the data."""
    needs_training_mode = False
    """Whether the model gives its loss only in training mode."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        """Whether a model is of this family."""
        return True

    @staticmethod
    def build(name: str, options: BuildOptions, /, **args: Any) -> BuiltModel:
        """Builds the model that `model.source: PREFIX:name` and `model.args` mean."""
        raise NotImplementedError

    @staticmethod
    def adopt(model: nn.Module, args: dict[str, Any]) -> nn.Module:
        """Sets up, in place, a model with its weights that `build` or the user built from this source and `args`."""
        return model

    @staticmethod
    def source_image_settings(name: str, model: Any, args: dict[str, Any], preprocess: Preprocess) -> dict[str, Any]:
        """The values for `data.image` that were published with the model that `build` made."""
        return {}

    @staticmethod
    def check_against_source(name: str, model: Any, batch: Any) -> None:
        """Raises InputError unless a model that `build` converted gives what its source does."""

    def image_settings(self) -> dict[str, Any]:
        """The values for `data.image` that the model itself states."""
        return {}

    def training_outputs(self, inputs: Any) -> list[Tensor]:
        """The differentiable outputs that pruning and distillation compare."""
        return tensors_in(call(self.model, inputs))

    def file_outputs(self, inputs: Any) -> list[Tensor]:
        """The outputs of the exported file."""
        return self.training_outputs(inputs)

    def decoder(self, batch: Any) -> Callable[..., tuple[Tensor, Tensor, Tensor]] | None:
        """The default for `model.decode`, for a detector whose file gives raw predictions."""
        return None

    def input_names(self, batch: Any) -> list[str]:
        """The names of the exported file's inputs."""
        if isinstance(batch, Mapping) and all(isinstance(each, Tensor) for each in batch.values()):
            return list(batch)
        return numbered("input", len(tree_leaves(batch)))

    def output_names(self, count: int) -> list[str]:
        """The names of `file_outputs`, of which there are `count`."""
        return numbered("output", count)

    def served_output_names(self) -> list[str]:
        """The names that the family's own libraries expect of a file's outputs, if they load such files."""
        return []

    def dynamic_axes(self, batch: Any) -> dict[str, dict[int, str]]:
        """The axes of any length, other than the batch, by input name. Token inputs share that of their mask."""
        if "attention_mask" not in self.input_names(batch):
            return {}
        return {name: {1: "sequence"} for name in batch if batch[name].shape == batch["attention_mask"].shape}

    def metadata(self, batch: Any) -> dict[str, str]:
        """The ONNX metadata that the family's own library reads from a file."""
        return {}


def call(model: nn.Module, inputs: Any) -> Any:
    """Calls a model on a batch. A mapping gives keyword arguments, and a sequence positional ones."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if isinstance(inputs, tuple | list):
        return model(*inputs)
    return model(inputs)


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def are_close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    """Whether they differ by at most this share of the largest finite value."""
    if found.shape != wanted.shape:
        return False
    largest = float(wanted.float().nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0.0
    return torch.allclose(found.float(), wanted.float(), rtol=0, atol=tolerance * largest, equal_nan=True)


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def is_library_instance(model: nn.Module, module: str, name: str) -> bool:
    """`isinstance` without the import, which takes seconds: no instance exists unless the module is loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(model, getattr(loaded, name))


def import_extra(package: str, extra: str, needed_by: str) -> Any:
    """Imports an optional dependency, which comes with one of automc's extras."""
    try:
        return import_module(package)
    except ModuleNotFoundError:
        raise InputError(f"model.source: {needed_by} needs an extra: pip install 'automc[{extra}]'") from None
