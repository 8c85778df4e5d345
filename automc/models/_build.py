from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn

from automc.config import ModelConfig, load_code, split_hub
from automc.core import InputError, first_line
from automc.models._detectors import is_detector
from automc.models._hubs import HUBS
from automc.models._huggingface import Tokenizer
from automc.models._weights import load_weights_file


def load_source(source: str, download: bool = False) -> Callable[..., nn.Module]:
    """With `download`, a library's model comes with its pretrained weights."""
    if hub := split_hub(source):
        return partial(HUBS[hub[0]][0], hub[1], download)
    return load_code(source, "model.source")


def image_settings(config: ModelConfig, model: nn.Module) -> dict[str, Any]:
    """The values for `data.image` that come with a library's model."""
    hub = split_hub(config.source or "")
    return HUBS[hub[0]][1](hub[1], model, config.args) if hub else {}


def load_tokenizer(config: ModelConfig | None, model: nn.Module, max_length: int | None) -> Tokenizer:
    hub = config and split_hub(config.source or "")
    if not config or not hub or hub[0] != "hf":
        raise InputError("data.text needs the tokenizer that comes with an `hf:` model.source")
    return Tokenizer(hub[1], model, config.args, max_length)


def as_built(config: ModelConfig, model: nn.Module) -> ModelConfig:
    """With the arguments that torchvision chose because it loaded its weights, so that a rebuild needs no download."""
    if not split_hub(config.source or ""):
        return config
    chosen = {name: getattr(model, name) for name in ("transform_input", "aux_logits") if hasattr(model, name)}
    if config.weights is None and not has_weights(config) and is_detector(model):
        # SSDlite's very shape depends on whether its backbone came pretrained.
        chosen |= {"weights_backbone": config.args.get("weights_backbone", "DEFAULT")}
    return config.model_copy(update={"args": config.args | chosen})


def has_weights(config: ModelConfig) -> bool:
    """Of code that builds a model, there is no telling."""
    declined = not config.args.get("weights", True) or not config.args.get("pretrained", True)
    return config.weights is not None or (split_hub(config.source or "") is not None and not declined)


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def build_model(config: ModelConfig, download: bool = True) -> nn.Module:
    """A new model on the CPU, in eval mode, with its weights loaded."""
    if config.source is None:
        raise InputError("model.source is missing: name the class or function that builds the model")
    source = load_source(config.source, download and config.weights is None)
    if isinstance(source, nn.Module) or not callable(source):
        raise InputError(
            f"model.source: {config.source} is an instance of {type(source).__name__}; "
            "name a class, or a function that returns the model"
        )
    try:
        # Constructors often pop from the lists that they are given.
        model = source(**deepcopy(config.args))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.source: calling {config.source} with model.args raised {first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model.source: {config.source} returned a {type(model).__name__}, not a torch.nn.Module")
    model = unwrapped(model).cpu().eval()
    if config.weights is not None:
        load_weights_file(model, config.weights)
    return model
