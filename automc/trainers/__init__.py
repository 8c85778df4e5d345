"""The one training loop, in place or on Ray Train."""

from collections.abc import Callable
from typing import TypeVar

from automc.trainers._distillation import Distillation
from automc.trainers._lessons import Teacher
from automc.trainers._loop import Hook, Recipe, Report, Stint, train
from automc.trainers._optimizers import LEARNING_RATES, choose_optimizer, default_rate
from automc.trainers._precision import bfloat16_is_faster

__all__ = [
    "LEARNING_RATES",
    "Distillation",
    "Hook",
    "Recipe",
    "Report",
    "Stint",
    "Teacher",
    "bfloat16_is_faster",
    "choose_optimizer",
    "default_rate",
    "run_on_ray_train",
    "train",
]

T = TypeVar("T")


def run_on_ray_train(work: Callable[[], T], workers: int, cpus_per_worker: int) -> T:
    """Runs `work` on every worker, and returns the first one's value. Ray Train is slow to import, and seldom used."""
    from automc.trainers import _ray_train

    return _ray_train.run_on_ray_train(work, workers, cpus_per_worker)
