"""Reads a checkpoint's smaller files, from its folder or from the hub."""

import json
from pathlib import Path
from typing import Any

from automc.core import InputError
from automc.models.huggingface._head import hub_args, transformers


def find_file(name: str, file: str, args: dict[str, Any]) -> Path | None:
    """The local path of one of a checkpoint's files, or None where it has no such file."""
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = transformers().utils.cached_file(name, file, **hub_args(args), **optional)
    return Path(found) if found else None


def read_json(name: str, file: str, args: dict[str, Any]) -> Any:
    """One of a checkpoint's JSON files, or an empty dict where it has no such file."""
    if (path := find_file(name, file, args)) is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"model.source: {path} is not JSON: {error}") from None
