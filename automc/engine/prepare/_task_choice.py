"""The task that a config, or a caller, asks for."""

from typing import Any

from torch import nn

from automc.config import Config, ModelConfig, load_code
from automc.core import CustomTask, InputError
from automc.models import is_detector
from automc.tasks import AGREEMENT, TASKS, Custom, DecodedDetection, Task, TorchvisionDetection


def load_custom_task(config: Config, given: Any) -> CustomTask | None:
    found = load_code(config.task, "task") if given is None and ":" in config.task else given
    if found is None:
        return None
    if not issubclass(found if isinstance(found, type) else type(found), CustomTask):
        raise InputError(f"task: {getattr(found, '__name__', found)!r:.60} does not extend automc.Task")
    if config.metric or config.data.unlabelled:
        raise InputError("task: a task of your own has its own metric, so leave out `metric` and data.label=none")
    try:
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InputError(f"task: making a {found.__name__} raised {type(error).__name__}: {error}") from error


def choose_task(config: Config, model: nn.Module, custom: CustomTask | None) -> Task:
    metric = AGREEMENT if config.data.unlabelled else config.metric
    if is_detector(model):
        if custom or config.task != "detection":
            raise InputError("torchvision's detectors take `task: detection`, and no other task, not even your own")
        heads = getattr(model, "roi_heads", None)
        if heads and (heads.has_mask() or heads.has_keypoint()):
            raise InputError("Mask R-CNN and Keypoint R-CNN are not supported: the file would give only boxes")
        if any(each.name == "data.image.size" for each in config.hyperparameters()):
            raise InputError("data.image.size cannot be searched for a detector that resizes its own input")
        return TorchvisionDetection(metric)
    if custom:
        return Custom(custom, config.train.batch_size)
    if config.task != "detection":
        return TASKS[config.task](metric)
    settings = config.model or ModelConfig()
    return DecodedDetection(
        metric, load_code(settings.decode, "model.decode") if settings.decode else None, settings.nms_iou
    )
