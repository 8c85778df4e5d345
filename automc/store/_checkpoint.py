"""`checkpoint/`: a long fine-tune, part of the way through."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, with_config

from automc.core import Checkpoint, InputError, Manifest, Trial, from_json, to_json
from automc.store._atomic import write_folder
from automc.store._model_folder import read_file

_STATE, _WEIGHTS = CHECKPOINT_FILES = ("checkpoint.json", "model.safetensors")


@with_config(ConfigDict(ser_json_inf_nan="strings"))
@dataclass(frozen=True)
class _State:
    format: Literal[1]
    trial: Trial
    manifest: Manifest
    progress: float
    seconds_left: float


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    state = _State(1, checkpoint.trial, checkpoint.manifest, checkpoint.progress, checkpoint.seconds_left)
    write_folder(folder, {_STATE: to_json(state), _WEIGHTS: checkpoint.weights})


def read_checkpoint(folder: Path) -> Checkpoint | None:
    if not folder.exists():
        return None
    try:
        state = from_json(_State, read_file(folder / _STATE), folder / _STATE)
        weights = read_file(folder / _WEIGHTS)
    except InputError as error:
        raise InputError(f"{error}. Delete {folder} to resume without it.") from None
    return Checkpoint(state.trial, state.manifest, weights, state.progress, state.seconds_left)
