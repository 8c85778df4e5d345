"""The one training loop, in place or on Ray Train."""

from automc.trainers._distillation import Distillation
from automc.trainers._held_out import HeldOutErrors, pseudovalues
from automc.trainers._loop import Recipe, train
from automc.trainers._modes import choose_autocast_dtype, should_freeze_bn
from automc.trainers._optimizers import LEARNING_RATES, choose_optimizer, default_rate
from automc.trainers._state import Hook, Report, TrainLimits, Validate
from automc.trainers._teacher import Teacher
from automc.trainers._token_distillation import TokenDistiller
from automc.trainers._workers import Workers, reports_from_workers

__all__ = [
    "LEARNING_RATES",
    "Distillation",
    "HeldOutErrors",
    "Hook",
    "Recipe",
    "Report",
    "Teacher",
    "TokenDistiller",
    "TrainLimits",
    "Validate",
    "Workers",
    "choose_autocast_dtype",
    "choose_optimizer",
    "default_rate",
    "pseudovalues",
    "reports_from_workers",
    "should_freeze_bn",
    "train",
]
