"""Loads the user's model, and normalises it once there is data to check that on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from automc.config import Config, ModelConfig
from automc.core import InputError, Normalisation, UserObjects
from automc.engine.prepare._identity import began_without_normalisation
from automc.models import (
    BuildOptions,
    BuiltModel,
    NormalisedModel,
    adapter_of,
    adopt,
    build,
    copy_of,
    has_weights,
    load_source,
    load_weights_file,
    make_callable,
    normalise,
    replay_normalisation,
    unwrapped,
)
from automc.runtimes import ONNX_SIZE_LIMIT


@dataclass(frozen=True)
class LoadedModel:
    """A model that can be called, and what the rest of the config takes from it."""

    config: Config
    """With the arguments that the model's library chose, and the task that the model implies."""
    callable_model: NormalisedModel
    section: ModelConfig | None
    """The config's `model`, if the model was built from it and not passed from Python."""
    has_new_weights: bool
    """Whether some of a pretrained model's weights are random."""
    may_rewrite: bool

    @property
    def model(self) -> nn.Module:
        return self.callable_model.model

    @property
    def has_weights(self) -> bool:
        return bool(self.config.model and has_weights(self.config.model)) and not self.has_new_weights

    def normalised(self, example: Any) -> NormalisedModel:
        """Rewrites the model in place."""
        result = self.callable_model
        if self.may_rewrite:
            # Searched arguments may build other architectures, whose modules have other names and shapes.
            replace_layers = not self.config.searches_model_args
            result = normalise(result, example, replace_layers, keep_trainable=_trains(self.config))
        # A frozen layer could not recover from its pruning.
        for parameter in result.model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return result

    def source(self, normalisation: Normalisation) -> Callable[..., nn.Module] | None:
        """Builds a normalised model from other `model.args`, in any worker."""
        if not (self.section and self.section.source):
            return None
        return partial(_build_normalised, load_source(self.section.source, self.has_new_weights), normalisation)


def load_model(config: Config, given: UserObjects) -> LoadedModel:
    own_task = given.task is not None or ":" in config.task
    built = _build(config, own_task) if given.model is None else _copy_given(config, given.model)
    if config.model and built.chosen_args:
        config = _with_model_settings(config, args=config.model.args | built.chosen_args)
    section = config.model if given.model is None else None
    may_rewrite = not began_without_normalisation(config, section)
    start = make_callable(built.model) if may_rewrite else NormalisedModel(built.model, Normalisation())
    adapter = adapter_of(start.model)
    if adapter.task and not own_task and "task" not in config.model_fields_set:
        config = config.model_copy(update={"task": adapter.task})
    if adapter.nms_iou and not (config.model and "nms_iou" in config.model.model_fields_set):
        config = _with_model_settings(config, nms_iou=adapter.nms_iou)
    return LoadedModel(config, start, section, bool(built.new_weights), may_rewrite)


def _build(config: Config, own_task: bool) -> BuiltModel:
    if config.model is None:
        raise InputError("There is no model: set model.source, or pass `model` from Python")
    task = config.task if "task" in config.model_fields_set and not own_task else None
    # A model without weights must come out the same on resume.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        built = build(config.model, BuildOptions(task=task, trains_new_weights=_trains(config)))
    _check_size(built.model)
    return built


def _copy_given(config: Config, given: nn.Module) -> BuiltModel:
    if not isinstance(given, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, not a {type(given).__name__}")
    if config.searches_model_args:
        raise InputError("model.args can only be searched for a model that is built from model.source")
    _check_size(given)
    model = adopt(copy_of(unwrapped(given)), None, {}).cpu().eval()
    if config.model and config.model.weights:
        load_weights_file(model, config.model.weights)
    return BuiltModel(model)


def _check_size(model: nn.Module) -> None:
    tensors = (*model.parameters(), *model.buffers())
    size = sum(4 * tensor.numel() if tensor.is_floating_point() else tensor.nbytes for tensor in tensors)
    if size > ONNX_SIZE_LIMIT:
        raise InputError(f"The model's weights take {size / 1e9:.2f} GB, and one ONNX file holds at most 2 GB")


def _trains(config: Config) -> bool:
    """Whether the user asked for training from labels, and not only for compression."""
    from_labels = config.train.epochs != 0 and config.space is None
    return (config.pretrain is not None or from_labels) and not config.data.unlabelled


def _with_model_settings(config: Config, **settings: Any) -> Config:
    return config.model_copy(update={"model": (config.model or ModelConfig()).model_copy(update=settings)})


def _build_normalised(source: Callable[..., nn.Module], normalisation: Normalisation, /, **args: Any) -> nn.Module:
    return replay_normalisation(unwrapped(source(**args)).eval(), normalisation)
