"""Writes a config as YAML, and its schema as JSON."""

from typing import Any

from automc.config._config import Config
from automc.config._credentials import without_credentials
from automc.config._document import assign, lookup
from automc.config._goal import OBJECTIVES
from automc.config._hyperparameters import SEARCHABLE, WrittenChoices, WrittenRange, as_written
from automc.config._units import format_limit
from automc.config._yaml import format_yaml


def dump_config(config: Config) -> str:
    """YAML with defaults and paths spelled out. It loads back to an equal config, but for credentials."""
    document = config.model_dump()
    document["space"] = document["space"] or "none"
    # What is left out of these depends on the task or on the model.
    document["data"]["image"] = config.data.image.model_dump(exclude_unset=True)
    if "task" not in config.model_fields_set:
        del document["task"]
    if config.model and "nms_iou" not in config.model.model_fields_set:
        del document["model"]["nms_iou"]
    if "batch_size" not in config.train.model_fields_set:
        del document["train"]["batch_size"]
    # A search may tune these unless they are set.
    for name in {"temperature", "feature_weight"} - config.methods.model_fields_set:
        del document["methods"][name]
    for name in OBJECTIVES:
        if document["goal"][name] is None:
            del document["goal"][name]
    document["goal"]["limits"] = {cost: format_limit(cost, limit) for cost, limit in config.goal.limits.items()}
    for dimension in config.hyperparameters():
        assign(document, dimension.name, as_written(dimension))
    for key in ("cluster.address", "cluster.storage", "cluster.dashboard", "tracking.uri"):
        if uri := lookup(document, key):
            assign(document, key, without_credentials(uri))
    return format_yaml(document)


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
