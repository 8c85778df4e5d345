"""Rewrites the table of keys in config.md from the config's JSON Schema. A test checks that it is current."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from automc.config import json_schema

PAGE = Path(__file__).with_name("config.md")
_TABLE = re.compile(r"(?m)^\| Key \| Default \| Meaning \|\n(\|.*\n)+")


def _rows(schema: dict[str, Any], section: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, field in section["properties"].items():
        options = field.get("anyOf", [field])
        searched = any("choices" in option.get("properties", ()) for option in options)
        field = options[0] if searched else field
        inner = [
            schema["$defs"][each["$ref"].rpartition("/")[2]] for each in options if "Config" in each.get("$ref", "")
        ]
        if "description" in field:
            default = field.get("default")
            text = "" if default in (None, [], {}) or inner else "`" + json.dumps(default).replace('"', "") + "`"
            yield f"| `{prefix}{name}`{' †' * searched} | {text} | {field['description']} |\n"
        for each in inner:
            yield from _rows(schema, each, f"{prefix}{name}.")


def current_page() -> str:
    schema = json_schema()
    table = "".join(["| Key | Default | Meaning |\n|---|---|---|\n", *_rows(schema, schema, "")])
    return _TABLE.sub(lambda _: table, PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(current_page())
