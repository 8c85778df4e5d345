import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from automc.config._config import Config
from automc.config._credentials import without_credentials
from automc.config._document import Document, assign, lookup
from automc.config._goal import OBJECTIVES
from automc.config._paths import anchor_paths
from automc.config._yaml import MAX_BYTES, parse_yaml, plain
from automc.core import InputError

# With all their keys commented out, these are null in YAML.
_SECTIONS = (
    *("data", "goal", "target", "methods", "search", "train", "cluster", "tracking"),
    *("model.args", "data.image", "goal.limits", "target.options", "train.stop"),
)


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file or a mapping, then apply overrides such as `search.time=5m`."""
    try:
        document = plain(source) if isinstance(source, Mapping) else _read(Path(source))
        for override in overrides:
            _apply(document, override)
        _refuse_empty_objective(document)
        anchor_paths(document, Path.cwd())
        for key in _SECTIONS:
            _drop_if_null(document, key)
        return Config.from_document(document)
    except InputError as error:
        # A message may quote a value, which may be long or secret.
        raise InputError(textwrap.shorten(without_credentials(str(error)[:5000]), 500)) from None


def _read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            document = parse_yaml(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a config: expected keys such as `model` and `data`")
    anchor_paths(document, path.parent)
    return {"name": path.stem, **document}


def _apply(document: Document, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"expected an override such as search.time=5m, got {override!r}")
    value = parse_yaml(text, f"the value of {key}")
    # An override has no other way to take back the file's objective.
    if value is not None and key in (f"goal.{name}" for name in OBJECTIVES):
        for name in OBJECTIVES:
            assign(document, f"goal.{name}", None)
    assign(document, key, value)


def _refuse_empty_objective(document: Document) -> None:
    """Whoever wrote `maximize:` and no value did not mean the default, which minimizes."""
    goal = document.get("goal")
    written = {name: goal[name] for name in OBJECTIVES if name in goal} if isinstance(goal, dict) else {}
    if written and all(value is None for value in written.values()):
        raise InputError(f"goal.{next(iter(written))}: is empty, and the goal has no other objective")


def _drop_if_null(document: Document, key: str) -> None:
    parent, _, name = key.rpartition(".")
    section = lookup(document, parent) if parent else document
    if isinstance(section, dict) and section.get(name) is None:
        section.pop(name, None)
