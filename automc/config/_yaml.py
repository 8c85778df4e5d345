"""YAML 1.2 in and out, within limits that keep a small file from filling the memory."""

import io
import numbers
import os
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError

from automc.core import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Constructor(SafeConstructor):
    """Builds Python values from YAML's nodes."""

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any) -> bool:
        # The library's own message quotes both values, which may be long or secret.
        if key in mapping:
            raise ConstructorError(problem=f"duplicate key {key!r}", problem_mark=key_node.start_mark)
        return True


# YAML 1.2 has no dates: `name: 2026-01-31` is a name.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str | bytes, where: object) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{where} is larger than a config may be ({MAX_BYTES:,} bytes)")
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        _check_expansion(text)
        document = yaml.load(text)
    except MarkedYAMLError as error:
        problem = " ".join(filter(None, (error.context, error.problem)))
        if "alias" in problem:
            problem += " (put quotes around a value that starts with *)"
        if "'\\t'" in problem:
            problem += " (indent with spaces, not tabs)"
        raise InputError(f"{where}, line {error.problem_mark.line + 1}: {problem}") from None
    # The library raises built-in errors for such things as `!!int x`, a list as a key, or an unknown %YAML version.
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise InputError(f"{where} cannot be read as UTF-8 YAML: {str(error).splitlines()[0]}") from None
    return plain(document)


def _check_expansion(text: str | bytes) -> None:
    """Count the values that the aliases stand for, without building them."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ConstructorError(problem=f"*{event.anchor} contains itself", problem_mark=event.start_mark)
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            count += 1
        if len(opened) > MAX_DEPTH:
            raise ConstructorError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=event.start_mark)
        if count > MAX_VALUES:
            raise ConstructorError(problem=f"expands to more than {MAX_VALUES:,} values", problem_mark=event.start_mark)


def plain(value: object, path: tuple[str, ...] = ()) -> Any:
    """A copy that shares nothing and holds only what YAML and JSON can store."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"{path[0]}: nested more than {MAX_DEPTH} deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple):
        return [plain(item, (*path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {key: plain(item, (*path, str(key))) for key, item in value.items()}
    raise InputError(
        f"{'.'.join(path) or 'config'}: expected text, a number, a list or a mapping, got a {type(value).__name__}"
    )


def format_yaml(document: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = MAX_BYTES
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump(plain(document), stream)
    return stream.getvalue()
