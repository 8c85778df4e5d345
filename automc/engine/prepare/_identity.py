"""What a resumed search must share with the one before, by config key."""

import json
from typing import Any

from torch import nn

from automc.config import Config, code_digest, function_digest
from automc.core import CustomTask
from automc.data import Data
from automc.models import weights_digest
from automc.reward import Reward

_MAY_CHANGE = {"workers", "backend", "device", "accumulate", "recompute", "resource"}
# A folder from before these keys existed lacks them, and must match a config that leaves them alone.
_ONLY_IF_CHANGED = {"shapes", "opset", "command", "stop", "resolution"}
_TASK_METHODS = ("loss", "score", "divergence", "train", "evaluate", "unpack")


def identity_of(
    config: Config, source: str | None, model: nn.Module, data: Data, reward: Reward | None, task: CustomTask | None
) -> dict[str, str]:
    values: dict[str, Any] = {key: getattr(config, key) for key in ("seed", "task", "metric", "pretrain")}
    for name in ("goal", "target", "methods", "train", "space"):
        if section := getattr(config, name):
            left_out = _MAY_CHANGE | (_ONLY_IF_CHANGED - section.model_dump(exclude_defaults=True).keys())
            values |= {f"{name}.{key}": value for key, value in section.model_dump(exclude=left_out).items()}
    values |= {
        **{dimension.name: dimension for dimension in config.hyperparameters()},
        "model.source": source and code_digest(source),
        "model.args": source and config.model and json.dumps(config.model.args, sort_keys=True, default=repr),
        "model.weights": weights_digest(model),
        "data": data.digest,
        "goal.reward": code_digest(config.goal.reward) if config.goal.reward else reward and function_digest(reward),
    }
    if task:
        methods = tuple(getattr(task, name) for name in _TASK_METHODS if task._has(name))
        code = code_digest(config.task) if ":" in config.task else function_digest(methods)
        values["task"] = code, task.metric, task.higher_is_better
    if config.model and config.model.decode:
        values |= {"model.decode": code_digest(config.model.decode), "model.nms_iou": config.model.nms_iou}
    return {key: str(value) for key, value in values.items()}
