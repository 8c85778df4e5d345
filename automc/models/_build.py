from copy import deepcopy

from torch import nn

from automc.config import ModelConfig, load_code
from automc.core import InputError
from automc.models._weights import load_weights_file


def build_model(config: ModelConfig) -> nn.Module:
    """A new model on the CPU, in eval mode, with its weights loaded."""
    if config.source is None:
        raise InputError("model.source is missing: name the class or function that builds the model")
    source = load_code(config.source, "model.source")
    if isinstance(source, nn.Module) or not callable(source):
        raise InputError(
            f"model.source: {config.source} is an instance of {type(source).__name__}; "
            "name a class, or a function that returns the model"
        )
    try:
        # Constructors often pop from the lists that they are given.
        model = source(**deepcopy(config.args))
    except Exception as error:
        detail = str(error).partition("\n")[0]
        raise InputError(
            f"model.source: calling {config.source} with model.args raised {type(error).__name__}: {detail}"
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model.source: {config.source} returned a {type(model).__name__}, not a torch.nn.Module")
    if isinstance(model, nn.DataParallel):
        model = model.module
    model.cpu().eval()
    if config.weights is not None:
        load_weights_file(model, config.weights)
    return model
