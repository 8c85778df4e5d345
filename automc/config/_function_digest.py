import hashlib
from functools import partial
from types import CodeType, FunctionType
from typing import Any

_DEEPEST = 6


def function_digest(function: object) -> str:
    """Changes with a function's code and with the plain values that it uses. It needs no file, as in a notebook."""
    return hashlib.sha256(repr(_content(function, _DEEPEST)).encode()).hexdigest()


def _content(value: Any, depth: int) -> object:
    if isinstance(value, int | float | str | bytes | None):
        return value
    parts: Any = ()
    if isinstance(value, FunctionType):
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, *used, *captured
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_names, *value.co_consts
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, tuple):
        parts = value
    elif isinstance(value, dict):
        parts = value.items()
    elif callable(value) and not isinstance(value, type):
        parts = (
            getattr(value, "__func__", type(value).__call__),
            getattr(getattr(value, "__self__", value), "__dict__", {}),
        )
    # Lists are left out: a reward that notes its calls in one is still the same reward.
    return [type(value).__qualname__, *(_content(part, depth - 1) for part in parts if depth)]
