"""Recognises the config of a language model, fills in its defaults, and refuses what it cannot use."""

from functools import reduce

from automc.config import Config
from automc.core import LANGUAGE_MODEL, TASKS, InputError, UserObjects
from automc.models.language import is_causal_model

_RUNTIME = "llamacpp"
# Between what llama.cpp's Q4_K_M and IQ4_XS lose on a small model. A bound of 1, as for accuracy, would ruin it.
_USUAL_KL = 0.05
_UNUSED_KEYS = (
    *("pretrain", "model.weights", "model.decode"),
    *("data.source", "data.features", "data.tokenizer", "data.classes", "data.group", "data.augment", "data.image"),
    *("methods.prune", "methods.quantize", "methods.granularity", "methods.sparsity", "methods.distill"),
    *("methods.temperature", "methods.feature_weight", "methods.label_weight"),
    *("space.activation_bits", "target.shapes", "target.batch_size", "target.options"),
    *("train.optimizer", "train.accumulate", "train.weight_decay", "train.stop.score", "train.stop.patience"),
)


def with_language_defaults(config: Config, given: UserObjects = UserObjects()) -> Config:
    """The config of any other model is returned as it is."""
    is_stated = "task" in config.model_fields_set or given.task is not None
    if not is_stated:
        may_train_a_head = config.pretrain or config.space is None or given.model is not None
        if config.target.runtime == _RUNTIME or (not may_train_a_head and is_causal_model(config.model)):
            config = config.model_copy(update={"task": LANGUAGE_MODEL})
    if config.task != LANGUAGE_MODEL:
        if config.target.runtime == _RUNTIME:
            raise InputError(f"target.runtime: {_RUNTIME} runs only `task: {LANGUAGE_MODEL}`")
        return config

    _refuse_what_is_unused(config, given)
    goal, metric = config.goal, TASKS[LANGUAGE_MODEL].choose_metric(config.metric)
    if goal.minimize and metric == "kl" and "max_drop" not in goal.model_fields_set:
        goal = goal.model_copy(update={"max_drop": _USUAL_KL})
    target = config.target.model_copy(update={"runtime": _RUNTIME})
    return config.model_copy(update={"goal": goal, "target": target, "metric": metric})


def _refuse_what_is_unused(config: Config, given: UserObjects) -> None:
    task = f"task: {LANGUAGE_MODEL}"
    if "runtime" in config.target.model_fields_set and config.target.runtime != _RUNTIME:
        raise InputError(f"target.runtime: `{task}` supports only {_RUNTIME}, not {config.target.runtime}")
    if any(each is not None for each in (given.model, given.data, given.task)):
        raise InputError(
            f"`{task}` reads its model and its text from files. Use model.source: hf:FOLDER and data.train"
        )
    if config.space is None:
        raise InputError(f"space: `{task}` only compresses, so `none` leaves it nothing to do")
    if searched := config.hyperparameters():
        raise InputError(f"{searched[0].name}: `{task}` searches no hyperparameters. Give one value")
    if config.space.sparsity not in ("auto", False):
        raise InputError("space.sparsity: llama.cpp has no sparse types")
    if config.train.workers not in ("auto", 1) or config.train.backend == "ray":
        raise InputError(f"train.workers: `{task}` fine-tunes on one worker, without Ray Train")
    for key in _UNUSED_KEYS:
        *sections, name = key.split(".")
        section = reduce(getattr, sections, config)
        if section is not None and getattr(section, name) != type(section).model_fields[name].default:
            raise InputError(f"{key}: has no meaning for `{task}`. Leave it out")
