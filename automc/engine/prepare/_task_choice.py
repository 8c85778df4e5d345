"""The task that a config, or a caller, asks for."""

from typing import Any

from torch import nn

from automc.config import Config, load_code
from automc.core import CustomTask, InputError
from automc.models import adapter_of, pipeline_of
from automc.tasks import AGREEMENT, FAMILY_TASKS, TASKS, Custom, SentenceEmbedding, Task


def load_custom_task(config: Config, given: Any) -> CustomTask | None:
    found = load_code(config.task, "task") if given is None and ":" in config.task else given
    if found is None:
        return None
    if not issubclass(found if isinstance(found, type) else type(found), CustomTask):
        raise InputError(f"task: {getattr(found, '__name__', found)!r:.60} does not extend automc.Task")
    if config.metric:
        raise InputError("task: a task of your own has its own metric, so leave out `metric`")
    try:
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InputError(f"task: making a {found.__name__} raised {type(error).__name__}: {error}") from error


def choose_task(config: Config, model: nn.Module, custom: CustomTask | None) -> Task:
    """The task, configured for this model."""
    metric = config.metric or (AGREEMENT if config.data.unlabelled else None)
    task: Task
    adapter = adapter_of(model)
    if family_task := FAMILY_TASKS.get(type(adapter)):
        if custom or config.task != adapter.task:
            raise InputError(f"This family of models takes only `task: {adapter.task}`, not even a task of your own")
        task = family_task(TASKS[config.task].choose_metric(metric))
    elif custom:
        task = Custom(custom, config.train.batch_size)
    elif config.task == "embedding" and (config.data.text or pipeline_of(model) or metric == "spearman"):
        task = SentenceEmbedding(TASKS[config.task].choose_metric(metric))
    else:
        task = TASKS[config.task](metric)
    task.configure(config, model)
    return task
