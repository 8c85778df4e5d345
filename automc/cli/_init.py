"""`automc init`."""

import os
from importlib.resources import files
from pathlib import Path

from automc.core import InputError

_COPIED = ("config.yaml", "model.py", "data.py")
_WEIGHTS = "weights.safetensors"


def write_starter(folder: Path) -> float:
    """Returns the validation accuracy of the weights that it trained."""
    existing = [name for name in (*_COPIED, _WEIGHTS) if os.path.lexists(folder / name)]
    if existing:
        raise InputError(f"{folder} already has {', '.join(existing)}, and init overwrites nothing; name a new folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        from automc.cli._train_starter import train_starter

        # Train first: an interruption then leaves no half of a starter in the way of the next attempt.
        weights, accuracy = train_starter()
        for name in _COPIED:
            (folder / name).write_bytes((files("automc.cli.starter") / name).read_bytes())
        (folder / _WEIGHTS).write_bytes(weights)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return accuracy
