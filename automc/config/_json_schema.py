from typing import Any

from automc.config._config import Config
from automc.config._hyperparameters import SEARCHABLE, WrittenChoices, WrittenRange


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a config as it is written: with units, ranges and choices."""
    schema = Config.model_json_schema()
    definitions = schema["$defs"]
    for key, kind in SEARCHABLE.items():
        *_, section, name = key.split(".")
        properties = definitions[f"{section.title()}Config"]["properties"]
        choices = WrittenChoices.model_json_schema()
        choices["properties"]["choices"]["items"] = properties[name]
        properties[name] = {"anyOf": [properties[name], choices, *([WrittenRange.model_json_schema()] if kind else [])]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "automc config"}
