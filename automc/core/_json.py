"""Writes and reads typed values as JSON."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from automc.core._errors import InputError

T = TypeVar("T")


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(value: object, indent: int | None = None) -> bytes:
    return _adapter(type(value)).dump_json(value, indent=indent)


def from_json(kind: type[T], text: bytes, where: object) -> T:
    """Parse a stored value; `where` names its file in the error."""
    try:
        return _adapter(kind).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if key == "format":
            raise InputError(f"{where} has format {first['input']!r}, which needs a newer automc") from None
        raise InputError(f"{where} is damaged: {key + ': ' if key else ''}{first['msg']}") from None
