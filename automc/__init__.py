"""Search for a faster or smaller version of a PyTorch model. Only the names in `__all__` are public."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from automc.controllers import Controller
from automc.core import AutomcError, InputError, Metrics, Summary
from automc.core import CustomTask as Task

if TYPE_CHECKING:
    from torch import nn

__all__ = ["AutomcError", "Controller", "InputError", "Metrics", "Task", "export", "load", "search"]


def search(
    config: str | PathLike[str] | Mapping[str, Any],
    *,
    model: "nn.Module | None" = None,
    data: Mapping[str, Any] | None = None,
    reward: Callable[[Metrics, Metrics], float] | None = None,
    task: Task | type[Task] | None = None,
) -> Summary:
    """Runs or resumes a search. The result has `status`, `baseline`, `best` and `front`.

    `model`, `data` (datasets or loaders, under "train", "validation" and "test"), `reward(candidate, baseline)` and
    `task` take the place of the config's. Bad input raises `InputError`; an unmet goal is `status == "unmet"`.
    """
    started = monotonic()
    from automc.config import load_config

    loaded = load_config(config if isinstance(config, Mapping) else Path(config))
    from automc.core import UserObjects
    from automc.engine import keeping_the_callers_state

    with keeping_the_callers_state():
        # Importing Rich draws a random number.
        from automc.engine import run_search

        return run_search(loaded, started, UserObjects(model, data, reward, task))


def load(path: str | PathLike[str], model: "nn.Module | None" = None, *, trust_code: bool = False) -> "nn.Module":
    """A new, trainable module from a model's folder, such as `runs/NAME/best`.

    `model` gives the original architecture, and is left as it is. Without it, `trust_code=True` lets automc import
    the source that the folder names. A language model needs neither, and comes as a module of transformers.
    """
    from automc.engine import rebuild

    return rebuild(Path(path), model, trust_code)


def export(model: "nn.Module", path: str | PathLike[str], *, calibration: Any = None) -> None:
    """Writes a model from `load`, perhaps trained further, as an ONNX file with the same bits and sparsity.

    A `path` that ends in `.tflite` gets a file for LiteRT instead.

    The ranges of int8 activations are those found in the search, or else are measured on `calibration`, a batch of
    inputs. Pass one after any training that is more than a polish.
    """
    from automc.engine import export

    export(model, Path(path), calibration)
