import glob
import os
import shlex
from collections.abc import Callable
from pathlib import Path

from automc.config._code import split_hub, split_reference
from automc.config._document import Document, assign, lookup


def _path(text: str, folder: Path) -> str:
    # Links are left unresolved: a cache's link named model.safetensors points at a file with no suffix.
    return os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)


def _pattern(text: str, folder: Path) -> str:
    # Brackets in the folder's own name are not part of the user's pattern.
    if glob.escape(text) != text and not os.path.lexists(_path(text, folder)):
        folder = Path(glob.escape(str(folder)))
    return _path(text, folder)


def _code(text: str, folder: Path) -> str:
    module, name = split_reference(text)
    return f"{_path(module, folder)}:{name}" if module.endswith(".py") else text


def _model(text: str, folder: Path) -> str:
    """A model's source, with its path resolved against `folder`.

    `hf:` names a folder, and `ultralytics:` a file, where there is one. Otherwise they name a published model.
    """
    library, name = split_hub(text) or ("", text)
    local = Path(_path(name, folder))
    if library == "onnx":
        return str(local)
    if (library == "hf" and local.is_dir()) or (library == "ultralytics" and local.is_file()):
        return f"{library}:{local}"
    return _code(text, folder)


def _path_or_hub(text: str, folder: Path) -> str:
    return _path(text, folder) if os.path.lexists(_path(text, folder)) else text


def _command(text: str, folder: Path) -> str:
    """The command, with each word that names a file in `folder` made absolute."""
    try:
        words = shlex.split(text)
    except ValueError:  # The schema reports it.
        return text
    return shlex.join(_path(word, folder) if os.path.isfile(_path(word, folder)) else word for word in words)  # noqa: PTH113


def _uri(text: str, folder: Path) -> str:
    file = text.removeprefix("sqlite:///")
    return text if file == text else f"sqlite:///{_path(file, folder)}"


_SPLITS = ("data.train", "data.validation", "data.test")
_PARTS = ("annotations", "images", "masks", "labels", "inputs")
_KINDS = {
    "task": _code,
    "model.source": _model,
    "model.weights": _path,
    "model.decode": _code,
    **dict.fromkeys(_SPLITS, _pattern),
    **{f"{split}.{part}": _path for split in _SPLITS for part in _PARTS},
    "data.augment": _code,
    "data.source": _code,
    "data.tokenizer": _path_or_hub,
    "goal.reward": _code,
    "search.controller": _code,
    "search.start_from": _path,
    "target.command": _command,
    "target.options.trt_engine_cache_path": _path,
    "target.options.trt_timing_cache_path": _path,
    "cluster.storage": _path,
    "tracking.uri": _uri,
}


def anchor_paths(document: Document, folder: Path) -> None:
    """Make the document's relative paths absolute, as seen from `folder`; `output` is seen from the working one."""
    for key, anchor in {**_KINDS, "output": _path}.items():
        base = Path.cwd() if key == "output" else folder.resolve()
        if value := lookup(document, key):
            assign(document, key, _anchored(value, anchor, base))


def _anchored(value: object, anchor: Callable[[str, Path], str], folder: Path) -> object:
    if isinstance(value, list):
        return [_anchored(each, anchor, folder) for each in value]
    # A URL is left as written, so that a message that refuses it can quote it.
    is_local = isinstance(value, str) and (anchor in (_uri, _command) or "://" not in value)
    return anchor(str(value), folder) if is_local else value
