"""NumPy's .npy and .npz files. They become datasets, which are then read like a user's own."""

import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from automc.config import AnnotatedImages, DataConfig
from automc.core import InputError
from automc.data.storage._store import require_memory

_SUFFIXES = (".npy", ".npz")
_INPUTS = ("x", "inputs", "input", "images", "image", "features", "data", "arr_0")
_TARGETS = ("label", "labels", "y", "targets", "target", "masks", "mask", "arr_1")
_SPLITS = {"train": "train", "val": "validation", "valid": "validation", "validation": "validation", "test": "test"}
_WITH_SPLIT = re.compile(rf"({'|'.join(_SPLITS)})_(.+)|(.+)_({'|'.join(_SPLITS)})", re.IGNORECASE)


@dataclass(frozen=True)
class ArrayDataset:
    """Rows of arrays, as pairs of inputs and a target. A single array of 8-bit images gives pictures."""

    inputs: tuple[np.ndarray, ...]
    targets: np.ndarray | None

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        target = None if self.targets is None else np.array(self.targets[row])
        if len(self.inputs) > 1:
            return tuple(_as_input(array[row]) for array in self.inputs), target
        return _as_picture(self.inputs[0][row]) or _as_input(self.inputs[0][row]), target


def holds_arrays(config: DataConfig) -> bool:
    paths = (each.images if isinstance(each, AnnotatedImages) else each for each in config.files().values())
    return all(Path(path).suffix.lower() in _SUFFIXES for path in paths)


def open_arrays(config: DataConfig) -> dict[str, ArrayDataset]:
    if config.text or config.group:
        raise InputError("data.text and data.group name columns, which arrays do not have")
    return {name: _open(files, name, config) for name, files in config.files().items()}


def _open(files: str | AnnotatedImages, split: str, config: DataConfig) -> ArrayDataset:
    path = Path(files.images if isinstance(files, AnnotatedImages) else files)
    arrays = _load(path, split)
    inputs = [_named(arrays, name, path, "data.features") for name in config.features]
    inputs = inputs or [_usual(arrays, _INPUTS, path, "data.features")]
    if config.unlabelled:
        targets = None
    elif isinstance(files, AnnotatedImages):
        labels = Path(files.annotations)
        targets = _usual(_load(labels, split), _TARGETS, labels, "a file of its own")
    elif config.label != ("label",):
        columns = [_named(arrays, name, path, "data.label") for name in config.label]
        targets = columns[0] if len(columns) == 1 else np.column_stack(columns)
    elif len(arrays) > len(inputs):
        targets = _usual(arrays, _TARGETS, path, "data.label")
    elif split == "train" and config.validation:
        targets = None
    else:
        raise InputError(
            f"{path} holds no labels. Write data.{split}: {{inputs: FILE, labels: FILE}}, or data.label=none"
        )

    used = inputs if targets is None else [*inputs, targets]
    if any(array.ndim == 0 or len(array) != len(used[0]) for array in used):
        shapes = ", ".join(str(array.shape) for array in used)
        raise InputError(f"data.{split}: the arrays have the shapes {shapes}, but each needs a row for each example")
    for array in inputs:
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path}: inputs must be real numbers, not {array.dtype}")
    return ArrayDataset(tuple(inputs), None if targets is None else _as_targets(targets))


def _load(path: Path, split: str) -> dict[str, np.ndarray]:
    """A file's arrays, by name.

    From a file of several splits, such as `x_train` and `x_test`, only this one's, as `x`.
    """
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"data.{split}: beside arrays, the labels must be in a .npy or .npz file too, not {path}")
    with _reading(path):
        if path.suffix.lower() == ".npy":
            return {"": np.lib.format.open_memmap(path, mode="r")}
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as loaded:
            assert loaded.zip is not None
            require_memory(sum(each.file_size for each in loaded.zip.infolist()), f"Keep fewer examples in {path}.")
            by_split: dict[str, dict[str, str]] = {}
            for key in loaded.files:
                if found := _WITH_SPLIT.fullmatch(key):
                    by_split.setdefault(_SPLITS[(found[1] or found[4]).lower()], {})[found[2] or found[3]] = key
            if len(by_split) > 1 and split not in by_split:
                raise InputError(f"data.{split}: {path} has arrays only for {' and '.join(by_split)}")
            keys = by_split.get(split) or next(iter(by_split.values()), {key: key for key in loaded.files})
            return {name: np.asarray(loaded[key]) for name, key in keys.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, EOFError, BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged, or holds Python objects, which are never unpickled") from None


def _named(arrays: Mapping[str, np.ndarray], name: str, path: Path, key: str) -> np.ndarray:
    if name not in arrays:
        raise InputError(f"{path} has no array {name!r}. Set {key} to one of: {', '.join(arrays) or 'it has no names'}")
    return arrays[name]


def _usual(arrays: Mapping[str, np.ndarray], names: tuple[str, ...], path: Path, key: str) -> np.ndarray:
    """The only array, or else the only one with a usual name."""
    found = [array for name, array in arrays.items() if len(arrays) == 1 or name.casefold() in names]
    if len(found) != 1:
        raise InputError(f"{path} holds {', '.join(arrays) or 'nothing'}. Give the right array in {key}")
    return found[0]


def _as_picture(row: np.ndarray) -> Image.Image | None:
    if row.dtype != np.uint8 or row.ndim not in (2, 3):
        return None
    if row.ndim == 3 and row.shape[2] not in (1, 3):
        if row.shape[0] not in (1, 3):
            return None
        row = row.transpose(1, 2, 0)
    return Image.fromarray(np.array(row[..., 0] if row.shape[2:] == (1,) else row))


def _as_input(row: np.ndarray) -> np.ndarray:
    """Wide integers may be indices, as of tokens. Anything else is a measurement."""
    is_index = row.dtype.kind in "iu" and row.dtype.itemsize >= 4
    return np.array(row, np.int64 if is_index else np.float32)


def _as_targets(targets: np.ndarray) -> np.ndarray:
    if targets.dtype.kind == "f":
        return targets.astype(np.float32, copy=False)
    return targets.astype(str) if targets.dtype.kind == "S" else targets
