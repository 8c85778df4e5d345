import glob
import os
from pathlib import Path

from automc.config._code import split_reference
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
    """`hf:` names a folder where there is one, and otherwise a model on the hub."""
    local = _path(text.removeprefix("hf:"), folder)
    return f"hf:{local}" if text.startswith("hf:") and Path(local).is_dir() else _code(text, folder)


def _uri(text: str, folder: Path) -> str:
    file = text.removeprefix("sqlite:///")
    return text if file == text else f"sqlite:///{_path(file, folder)}"


_KINDS = {
    "model.source": _model,
    "model.weights": _path,
    "data.train": _pattern,
    "data.validation": _pattern,
    "data.test": _pattern,
    "data.source": _code,
    "goal.reward": _code,
    "search.controller": _code,
    "search.start_from": _path,
    "tracking.uri": _uri,
}


def anchor_paths(document: Document, folder: Path) -> None:
    """Make the document's relative paths absolute, as seen from `folder`; `output` is seen from the working one."""
    for key, anchor in {**_KINDS, "output": _path}.items():
        value = lookup(document, key)
        # A URL is left as written, so that the message that refuses it can quote it.
        if value and isinstance(value, str) and (anchor is _uri or "://" not in value):
            assign(document, key, anchor(value, Path.cwd() if key == "output" else folder.resolve()))
