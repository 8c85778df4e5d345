"""What a resumed search must share with the one before, by config key."""

import json
from hashlib import sha256
from typing import Any

from automc.config import Config, ModelConfig, code_digest, function_digest
from automc.core import CustomTask, Normalisation, to_json
from automc.engine.prepare._width_folding import folding_identity
from automc.reward import Reward
from automc.store import RunFolder

_MAY_CHANGE = {"workers", "backend", "device", "precision", "accumulate", "recompute", "resource"}
# A folder from before these keys existed lacks them, and must match a config that leaves them alone.
_ONLY_IF_CHANGED = {
    *("shapes", "opset", "command", "stop", "resolution", "weight_bits", "options"),
    *("feature_weight", "label_weight", "low_rank"),
}
# `auto` depends on the machine, so `folding_identity` records what it came to.
_SETTLED = {"width_folding"}
_NORMALISATION = "model.normalisation"
_TASK_METHODS = ("loss", "score", "divergence", "train", "evaluate", "unpack")


def identity_of(
    config: Config,
    section: ModelConfig | None,
    weights_digest: str,
    data_digest: str,
    reward: Reward | None,
    task: CustomTask | None,
) -> dict[str, str]:
    """The settings and digests that must match for a search to resume.

    `section` is None for a model that was passed from Python.
    """
    values: dict[str, Any] = {key: getattr(config, key) for key in ("seed", "task", "metric", "pretrain")}
    for name in ("goal", "target", "methods", "train", "space"):
        if settings := getattr(config, name):
            left_alone = _ONLY_IF_CHANGED - settings.model_dump(exclude_defaults=True).keys()
            left_out = _MAY_CHANGE | left_alone | _SETTLED
            values |= {f"{name}.{key}": value for key, value in settings.model_dump(exclude=left_out).items()}
    values |= {
        **{dimension.name: dimension for dimension in config.hyperparameters()},
        **_source_identity(section),
        **folding_identity(config),
        "model.weights": weights_digest,
        "data": data_digest,
        "goal.reward": code_digest(config.goal.reward) if config.goal.reward else reward and function_digest(reward),
    }
    if task:
        methods = tuple(getattr(task, name) for name in _TASK_METHODS if task._has(name))
        code = code_digest(config.task) if ":" in config.task else function_digest(methods)
        values["task"] = code, task.metric, task.higher_is_better
    if config.model and config.model.decode:
        values |= {"model.decode": code_digest(config.model.decode), "model.nms_iou": config.model.nms_iou}
    return {key: str(value) for key, value in values.items()}


def normalisation_identity(normalisation: Normalisation) -> dict[str, str]:
    """The rewrites' part of a run's identity.

    It is empty for a model that was not rewritten, as in the folders of releases that rewrote none.
    """
    return {} if normalisation == Normalisation() else {_NORMALISATION: sha256(to_json(normalisation)).hexdigest()}


def began_without_normalisation(config: Config, section: ModelConfig | None) -> bool:
    """Whether the run folder holds a search of this model as it was built, whose trials name the model's own layers."""
    stored = RunFolder(config.output).identity()
    if stored is None or _NORMALISATION in stored:
        return False
    return all(stored.get(key, value) == value for key, value in _source_identity(section).items())


def _source_identity(section: ModelConfig | None) -> dict[str, str]:
    if section is None or section.source is None:
        return {"model.source": "None", "model.args": "None"}
    arguments = json.dumps(section.args, sort_keys=True, default=repr)
    return {"model.source": code_digest(section.source), "model.args": arguments}
