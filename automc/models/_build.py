"""Builds the model that a config's `model` section names."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from automc.config import DataConfig, ImageConfig, ModelConfig, load_code, split_hub
from automc.core import InputError, first_line
from automc.models._adapter import BuildOptions, BuiltModel, Preprocess, UnknownPreprocessing, is_library_instance
from automc.models._registry import SOURCES, adapter_of
from automc.models._weights import load_weights_file
from automc.models.huggingface import Tokenizer
from automc.models.normalising import unwrapped

# A model's arguments, once it has been built, name its head unless that is a classifier.
_REBUILDING = BuildOptions(download=False, task="classification", trains_new_weights=True)


def build_model(config: ModelConfig, download: bool = True) -> nn.Module:
    """A new model on the CPU, in eval mode, with its weights loaded. Without `download`, it is being rebuilt."""
    return build(config, BuildOptions() if download else _REBUILDING).model


def build(config: ModelConfig, options: BuildOptions) -> BuiltModel:
    """Builds the model, with the arguments that its library chose. Weights that a checkpoint lacks are an error."""
    if config.source is None:
        raise InputError("model.source is missing: name the class or function that builds the model")
    if config.weights is not None:
        options = replace(options, download=False)
    try:
        # Constructors often pop from the lists that they are given.
        built = _call_source(config.source, deepcopy(config.args), options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.source: calling {config.source} with model.args raised {first_line(error)}") from error
    model = unwrapped(built.model).cpu().eval()
    if config.weights is not None:
        load_weights_file(model, config.weights)
    elif built.new_weights and not options.trains_new_weights:
        first, *others = built.new_weights
        raise InputError(
            f"model.source: the checkpoint of {config.source} does not supply {len(built.new_weights)} of the weights "
            f"of this {type(model).__name__} ({first}{', ...' if others else ''}), which would be random. "
            "Check model.args, or give model.weights. To train them, set `pretrain` or `space: none`"
        )
    return replace(built, model=adopt(model, config.source, config.args | built.chosen_args))


def adopt(model: nn.Module, source: str | None, args: dict[str, Any]) -> nn.Module:
    """Sets up a model of a library's own class, in place, as one from this `model.source` is."""
    if is_library_instance(model, "ultralytics.engine.model", "Model"):  # `YOLO(...)`, which only holds the network.
        return SOURCES["ultralytics"].adopt(model.get_submodule("model"), args)
    hub = split_hub(source or "")
    return SOURCES[hub[0]].adopt(model, args) if hub else model


def _call_source(source: str, args: dict[str, Any], options: BuildOptions) -> BuiltModel:
    if hub := split_hub(source):
        return SOURCES[hub[0]].build(hub[1], options, **args)
    builder = load_code(source, "model.source")
    if isinstance(builder, nn.Module) or not callable(builder):
        raise InputError(
            f"model.source: {source} is an instance of {type(builder).__name__}; "
            "name a class, or a function that returns the model"
        )
    model = builder(**args)
    if not isinstance(model, nn.Module):
        raise InputError(f"model.source: {source} returned a {type(model).__name__}, not a torch.nn.Module")
    return BuiltModel(model)


def load_source(source: str, download: bool = False) -> Callable[..., nn.Module]:
    """A function of `model.args` that builds the model, and that can be sent to a node without the user's files."""
    if hub := split_hub(source):
        return partial(_build_from_library, *hub, replace(_REBUILDING, download=download))
    return load_code(source, "model.source")


def _build_from_library(prefix: str, name: str, options: BuildOptions, /, **args: Any) -> nn.Module:
    return SOURCES[prefix].adopt(SOURCES[prefix].build(name, options, **args).model, args)


def image_settings(
    config: ModelConfig | None, model: nn.Module, written: ImageConfig, preprocess: Preprocess
) -> dict[str, Any]:
    """The defaults for `data.image` that come with a model. `config` is None for one that was passed from Python."""
    settings = adapter_of(model).image_settings()
    if config and (hub := split_hub(config.source or "")):
        try:
            settings |= SOURCES[hub[0]].source_image_settings(hub[1], model, config.args, preprocess)
        except UnknownPreprocessing:
            if not (written.size and written.mean):
                raise
    return settings


def check_against_source(config: ModelConfig, model: nn.Module, batch: Any) -> None:
    """Raises InputError unless a model that was converted from a file gives what the file does."""
    if config.weights is None and (hub := split_hub(config.source or "")):
        with torch.no_grad():
            SOURCES[hub[0]].check_against_source(hub[1], model, batch)


def load_tokenizer(config: ModelConfig | None, model: nn.Module, data: DataConfig) -> Tokenizer:
    if data.tokenizer:
        return Tokenizer("data.tokenizer", data.tokenizer, {}, model, data.max_length)
    hub = config and split_hub(config.source or "")
    if not config or not hub or hub[0] != "hf":
        raise InputError("data.text needs data.tokenizer, or the tokenizer that comes with an `hf:` model.source")
    return Tokenizer("model.source", hub[1], config.args, model, data.max_length)


def has_weights(config: ModelConfig) -> bool:
    """Whether the config asks for trained weights. Of code that builds a model, there is no telling."""
    declined = not config.args.get("weights", True) or not config.args.get("pretrained", True)
    return config.weights is not None or (split_hub(config.source or "") is not None and not declined)
