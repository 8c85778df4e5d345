"""`checkpoint/`: a long fine-tune, part of the way through."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, with_config

from automc.core import Checkpoint, InputError, Manifest, Trial, from_json, to_json
from automc.store._atomic import replacing_folder, write_file
from automc.store._model_folder import read_file

_STATE, _WEIGHTS = "checkpoint.json", "model.safetensors"
CHECKPOINT_FILES = (_STATE, _WEIGHTS)


@with_config(ConfigDict(ser_json_inf_nan="strings"))
@dataclass(frozen=True)
class _State:
    """`checkpoint.json`: a checkpoint without its weights."""

    format: Literal[1]
    trial: Trial
    manifest: Manifest
    progress: float
    seconds_left: float


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    state = _State(1, checkpoint.trial, checkpoint.manifest, checkpoint.progress, checkpoint.seconds_left)
    with replacing_folder(folder) as scratch:
        write_file(scratch / _STATE, to_json(state))
        write_file(scratch / _WEIGHTS, checkpoint.weights)


def read_checkpoint(folder: Path) -> Checkpoint | None:
    if not folder.exists():
        return None
    try:
        state = from_json(_State, read_file(folder / _STATE), folder / _STATE)
        weights = read_file(folder / _WEIGHTS)
    except InputError as error:
        raise InputError(f"{error}. Delete {folder} to resume without it.") from None
    return Checkpoint(state.trial, state.manifest, weights, state.progress, state.seconds_left)
