"""Where a fine-tune stands: when it ends, and when it validates, reports and saves its weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean
from time import monotonic
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from automc.models import save_weights
from automc.trainers._held_out import HeldOutErrors, is_clearly_worse
from automc.trainers._modes import keeping_modes

_CURVE_POINTS = 20
_REPORT_SECONDS = 5.0
# A checkpoint is made after each epoch, within these bounds on the time since the last.
_SOONEST_CHECKPOINT_SECONDS, _LATEST_CHECKPOINT_SECONDS = 10.0, 45.0
_VALIDATION_SHARE = 0.03

Validate = Callable[[nn.Module], float]
Measured = TypeVar("Measured")


class Hook(ABC):
    """How a compression method takes part in training. Every worker has a copy, and they are called alike.

    It may change only tensors, and only in place, since a CUDA graph would see no other change.
    """

    @abstractmethod
    def after_step(self, model: nn.Module, progress: float) -> None:
        """Called after each optimizer step. `progress` rises to exactly 1."""

    def has_compressed(self, progress: float) -> bool:
        """Whether the compression is complete. Until it has, a good score is no reason to stop."""
        return True


@dataclass(frozen=True)
class TrainLimits:
    """The bounds on a fine-tune. It ends at the first, and the learning rate reaches zero by the first two."""

    seconds: float
    examples: float = math.inf
    start: int = 0
    """The examples that the model has seen already."""
    progress: float = 0.0
    """Where the schedule stood at the checkpoint that this goes on from."""
    score: float | None = None
    patience: int | None = None
    direction: int = 1
    """-1 where a lower score is better."""
    validation_seconds: float = 0.0
    """What a validation takes. If this is given, only as many are made as take a small share of the time."""
    checkpoints: bool = False


@dataclass(frozen=True)
class Report:
    """A fine-tune's progress so far. Its curves hold pairs of the examples seen and a value."""

    progress: float
    examples: int
    seconds: float
    losses: tuple[tuple[int, float], ...]
    scores: tuple[tuple[int, float], ...]
    weights: bytes | None
    """Where a checkpoint is due."""


@dataclass(frozen=True)
class _BestEpoch:
    """The weights that early stopping would go back to."""

    signed_score: float
    number: int
    weights: dict[str, torch.Tensor]


class TrainState:
    """A fine-tune's clock, curves and stopping rules. `epoch` is the number of examples in one."""

    def __init__(
        self,
        model: nn.Module,
        limits: TrainLimits,
        hooks: Sequence[Hook],
        epoch: int,
        validate: Validate | None,
        held_out_errors: HeldOutErrors | None,
    ) -> None:
        self._model, self._limits, self._hooks, self._epoch, self._validate = model, limits, hooks, epoch, validate
        self._is_rank_zero = not dist.is_initialized() or dist.get_rank() == 0
        self.progress, self._seen = limits.progress, 0
        self._started = self._reported = self._saved = monotonic()
        self._recent: list[float] = []
        self._losses: list[tuple[int, float]] = []
        self._scores: list[tuple[int, float]] = []
        self._validating_seconds = 0.0
        self._best: _BestEpoch | None = None
        self._held_out_errors = held_out_errors
        self._initial: tuple[list[float], dict[str, torch.Tensor]] | None = None
        self._seconds = limits.seconds
        # A model that is not as sparse yet as was asked is no result, however good.
        if held_out_errors and all(hook.has_compressed(self.progress) for hook in hooks):
            self._initial = self._evaluate(held_out_errors), deepcopy(model.state_dict())
            # Time is set aside for this measurement and its twin at the end, but never most of it.
            spent, self._started = monotonic() - self._started, monotonic()
            self._seconds = max(limits.seconds - 2 * spent, limits.seconds / 2)

    def restart_clock(self) -> None:
        """Starts the schedule now. It ends when it would have, unless less than half of its time is left."""
        spent, self._started = monotonic() - self._started, monotonic()
        self._seconds = max(self._seconds - spent, self._seconds / 2)

    def share_done(self, examples: int) -> float:
        """The share of the limits that is used once so many more examples are seen."""
        by_time = (monotonic() - self._started) / max(self._seconds, 1e-3)
        return min(max((self._seen + examples) / self._limits.examples, by_time), 1.0)

    def after_step(self, examples: int, share_done: float, loss: float | None) -> Report | None:
        """Counts a step, and returns a report if one is due."""
        limits, before = self._limits, self._limits.start + self._seen
        self._seen += examples
        # The sum could round to just below 1.
        self._advance(1.0 if share_done == 1 else limits.progress + (1 - limits.progress) * share_done)
        epoch_ended = (before + examples) // self._epoch > before // self._epoch
        if (epoch_ended and self.progress < 1) or (self.progress == 1 and self._best):
            self._end_epoch()
        new_point = self._record_loss(loss, share_done)
        now, weights = monotonic(), None
        interval = _SOONEST_CHECKPOINT_SECONDS if epoch_ended else _LATEST_CHECKPOINT_SECONDS
        if self.progress == 1:
            self._finish()
        elif limits.checkpoints and self._is_rank_zero and now - self._saved >= interval:
            weights, self._saved = save_weights(self._model), now
        elif not new_point and now - self._reported < _REPORT_SECONDS:
            return None
        self._reported = now
        return Report(self.progress, self._seen, now - self._started, tuple(self._losses), tuple(self._scores), weights)

    def _finish(self) -> None:
        self._model.eval().zero_grad()
        if self._held_out_errors and self._initial:
            errors, weights = self._initial
            if is_clearly_worse(self._evaluate(self._held_out_errors), errors):
                self._model.load_state_dict(weights)

    @torch.no_grad()
    def _evaluate(self, measure: Callable[[nn.Module], Measured]) -> Measured:
        with keeping_modes(self._model):
            return measure(self._model.eval())

    def _record_loss(self, loss: float | None, share_done: float) -> bool:
        """Returns whether the curve has a new point, which is the mean since its last."""
        if loss is None:
            return False
        self._recent.append(loss)
        if self.progress < 1 and share_done * _CURVE_POINTS < len(self._losses) + 1:
            return False
        self._losses.append((self._seen, fmean(self._recent)))
        self._recent.clear()
        return True

    def _advance(self, progress: float) -> None:
        self.progress = progress
        for hook in self._hooks:
            hook.after_step(self._model, progress)

    def _end_epoch(self) -> None:
        limits, score = self._limits, self._score()
        if math.isnan(score):
            return
        self._scores.append((self._seen, score))
        if not all(hook.has_compressed(self.progress) for hook in self._hooks):
            return
        signed = limits.direction * score
        stops = limits.score is not None and signed >= limits.direction * limits.score
        if limits.patience:
            if self._best is None or signed > self._best.signed_score:
                self._best = _BestEpoch(signed, len(self._scores), deepcopy(self._model.state_dict()))
            if len(self._scores) - self._best.number >= limits.patience or self.progress == 1:
                stops = True
            if stops:
                self._model.load_state_dict(self._best.weights)
        if stops:
            self._advance(1.0)

    def _score(self) -> float:
        """The first worker's, on the whole validation set, so that all workers stop together. NaN if it is skipped."""
        if self._validate is None:
            return math.nan
        score, begun = torch.tensor(math.nan, dtype=torch.float64), monotonic()
        next_one = self._limits.validation_seconds
        affordable = self._validating_seconds + next_one < _VALIDATION_SHARE * (begun - self._started)
        if self._is_rank_zero and (affordable or not next_one):
            score.fill_(self._evaluate(self._validate))
            self._validating_seconds += monotonic() - begun
        if dist.is_initialized():
            dist.broadcast(score, 0)
        return float(score)
