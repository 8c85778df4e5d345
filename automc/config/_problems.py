"""Validation errors, reworded as one line that names the key."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from automc.config._fields import Section, SubkeyError
from automc.core import InputError

S = TypeVar("S", bound=Section)


def validated(kind: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """A section built from its values, or an InputError that names the bad key.

    `prefix` is the section's dotted key and a dot.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = prefix + ".".join(part for part in problem["loc"] if isinstance(part, str))
    cause = problem.get("ctx", {}).get("error")
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        key = prefix + ".".join(map(str, problem["loc"]))
        message = unknown_key(key, list(_keys(kind, prefix)))
    elif cause:
        key += f".{cause.key}" if isinstance(cause, SubkeyError) else ""
        message = str(cause)
    elif problem["type"] == "missing":
        message = "is missing"
    else:
        wanted = {
            "model_type": "expected keys and values",
            "dict_type": "expected keys and values",
            "tuple_type": "expected a list",
            "path_type": "expected a path",
            "int_type": "expected a whole number",
            "too_short": f"expected at least {problem.get('ctx', {}).get('min_length')} in the list",
        }.get(problem["type"], problem["msg"].replace("Input should be", "expected"))
        message = f"{wanted}, got {problem['input']!r}"
    raise InputError(f"{key.rstrip('.')}: {message}")


def unknown_key(key: str, known: Sequence[str]) -> str:
    section, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    nearest = [key.removesuffix(name) + match for match in get_close_matches(name.lower(), siblings, n=1, cutoff=0.7)]
    misplaced = [other for other in known if other.endswith(f".{name}")]
    if key in known:
        return "write a dotted key as nested keys, except on the command line"
    if nearest or misplaced:
        return f"unknown key; did you mean {' or '.join(nearest or misplaced)}?"
    return f"unknown key; the keys here are {', '.join(siblings)}"


def _keys(kind: type[Section], prefix: str) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield prefix + name
        for member in (field.annotation, *get_args(field.annotation)):
            if isinstance(member, type) and issubclass(member, Section):
                yield from _keys(member, f"{prefix}{name}.")
