"""Builds the model that a config's `model` section names."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from automc.config import ModelConfig, load_code, split_hub
from automc.core import InputError, first_line
from automc.models._adapter import BuildOptions, BuiltModel
from automc.models._registry import SOURCES, adapter_of
from automc.models._weights import load_weights_file
from automc.models.huggingface import Tokenizer


def build_model(config: ModelConfig, download: bool = True) -> nn.Module:
    """A new model on the CPU, in eval mode, with its weights loaded."""
    return build(config, BuildOptions(download)).model


def build(config: ModelConfig, options: BuildOptions) -> BuiltModel:
    """`build_model`, with what the model's library chose. Weights that a checkpoint lacks are an error."""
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
        return BuiltModel(model, built.chosen_args)
    if built.new_weights and not options.trains_new_weights:
        first, *others = built.new_weights
        raise InputError(
            f"model.source: the checkpoint of {config.source} does not supply {len(built.new_weights)} of the weights "
            f"of this {type(model).__name__} ({first}{', ...' if others else ''}), which would be random. "
            "Check model.args, or give model.weights. To train them, set `pretrain` or `space: none`"
        )
    return replace(built, model=model)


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
        return partial(_build_from_library, *hub, BuildOptions(download, trains_new_weights=True))
    return load_code(source, "model.source")


def _build_from_library(prefix: str, name: str, options: BuildOptions, /, **args: Any) -> nn.Module:
    return SOURCES[prefix].build(name, options, **args).model


def image_settings(config: ModelConfig | None, model: nn.Module) -> dict[str, Any]:
    """The values for `data.image` that come with a model. `config` is None for one that was passed from Python."""
    settings = adapter_of(model).image_settings()
    if config and (hub := split_hub(config.source or "")):
        settings |= SOURCES[hub[0]].source_image_settings(hub[1], model, config.args)
    return settings


def load_tokenizer(config: ModelConfig | None, model: nn.Module, max_length: int | None) -> Tokenizer:
    hub = config and split_hub(config.source or "")
    if not config or not hub or hub[0] != "hf":
        raise InputError("data.text needs the tokenizer that comes with an `hf:` model.source")
    return Tokenizer(hub[1], model, config.args, max_length)


def has_weights(config: ModelConfig) -> bool:
    """Whether the config asks for trained weights. Of code that builds a model, there is no telling."""
    declined = not config.args.get("weights", True) or not config.args.get("pretrained", True)
    return config.weights is not None or (split_hub(config.source or "") is not None and not declined)


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model
