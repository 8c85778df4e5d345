"""Dotted keys in a config that is still nested dicts."""

from typing import Any

Document = dict[str, Any]


def lookup(document: Document, key: str) -> Any:
    """The value at a dotted key, or None where it is absent."""
    value: Any = document
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def assign(document: Document, key: str, value: object) -> None:
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(document.get(section), dict):
            document[section] = {}
        document = document[section]
    document[last] = value
