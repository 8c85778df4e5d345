"""The one training loop. It runs alone, or on every worker of a `torch.distributed` group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

import torch
import torch.distributed as dist
from torch import Tensor, nn

from automc.core import AutomcError
from automc.data import Split
from automc.models import forward
from automc.tasks import Task
from automc.trainers._distillation import Distillation
from automc.trainers._lessons import Lesson, Teacher, lessons
from automc.trainers._optimizers import make_optimizers

_WARM_UP = 0.04
_CURVE_POINTS = 20


class Hook(ABC):
    """How a compression method takes part in training. Every worker has a copy, and they are called alike."""

    @abstractmethod
    def after_step(self, model: nn.Module, progress: float) -> None:
        """`progress` rises to exactly 1."""


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    lr: float
    weight_decay: float
    batch_size: int
    """Over all workers."""
    distillation: Distillation
    seed: int
    bfloat16: bool = False
    hooks: tuple[Hook, ...] = ()


@dataclass(frozen=True)
class Stint:
    """Training ends at whichever bound comes first, and the learning rate falls to zero just then."""

    seconds: float
    examples: float = math.inf
    start: int = 0
    """The examples that the model has seen already."""


@dataclass(frozen=True)
class Report:
    progress: float
    examples: int
    seconds: float
    losses: tuple[tuple[int, float], ...]


def train(
    model: nn.Module, split: Split, task: Task, teacher: Teacher | None, recipe: Recipe, stint: Stint
) -> Iterator[Report]:
    """Trains `model` in place, and reports now and then. After the last report it is in evaluation mode."""
    rank, workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    optimizers = make_optimizers(recipe.optimizer, model, recipe.lr, recipe.weight_decay)
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    torch.manual_seed(recipe.seed + stint.start + rank)
    model.train()
    started, seen, progress = monotonic(), 0, 0.0
    recent: list[float] = []
    losses: list[tuple[int, float]] = []
    for lesson in lessons(split, teacher, recipe.batch_size, recipe.seed, stint.start, rank, workers, lambda: progress):  # noqa: B023
        model.zero_grad()
        loss = _loss(model, lesson, task, recipe) * len(lesson.targets) / recipe.batch_size
        loss.backward()
        seen += recipe.batch_size
        reached = max(seen / stint.examples, (monotonic() - started) / max(stint.seconds, 1e-3))
        # The first worker's clock counts, so that all take the same steps.
        total, reached = _sum_over_workers(model, torch.tensor([loss.item(), reached * (rank == 0)])).tolist()
        if not math.isfinite(total):
            raise AutomcError(f"The loss became {total} after {seen} examples; train.lr={recipe.lr:g} may be too high")
        for group, rate in rates:
            group["lr"] = rate * min(reached / _WARM_UP, 1 - progress)
        for optimizer in optimizers:
            optimizer.step()
        progress = min(reached, 1.0)
        for hook in recipe.hooks:
            hook.after_step(model, progress)
        recent.append(total)
        if progress == 1 or progress * _CURVE_POINTS >= len(losses) + 1:
            losses.append((seen, sum(recent) / len(recent)))
            recent.clear()
            if progress == 1:
                model.eval().zero_grad()
            yield Report(progress, seen, monotonic() - started, tuple(losses))
        if progress == 1:
            return


def _loss(model: nn.Module, lesson: Lesson, task: Task, recipe: Recipe) -> Tensor:
    with torch.autocast("cpu", enabled=recipe.bfloat16):
        answers = forward(model, lesson.inputs, recipe.distillation.features if lesson.taught else ())
    if lesson.taught is None:
        return task.loss(answers, lesson.targets)
    return recipe.distillation.loss(task, answers, lesson.taught, lesson.targets)


def _sum_over_workers(model: nn.Module, extras: Tensor) -> Tensor:
    """Sums the gradients in place, and `extras` in the same message."""
    if not dist.is_initialized():
        return extras
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    message = torch.cat([*(gradient.flatten() for gradient in gradients), extras])
    dist.all_reduce(message)
    *sums, extras = message.split([*(gradient.numel() for gradient in gradients), len(extras)])
    for parameter, gradient, total in zip(parameters, gradients, sums, strict=True):
        parameter.grad = gradient.copy_(total.view(gradient.shape))
    return extras
