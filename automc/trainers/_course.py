"""Where a fine-tune stands: when it ends, and when it validates, reports and saves its weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from time import monotonic

import torch
import torch.distributed as dist
from torch import nn

from automc.models import save_weights

_CURVE_POINTS = 20
_REPORT_SECONDS = 5.0
# A checkpoint is made after each epoch, but not sooner than the first of these, nor later than the second.
_CHECKPOINT_SECONDS = 10.0, 45.0
_VALIDATION_SHARE = 0.03

Validate = Callable[[nn.Module], float]


class Hook(ABC):
    """How a compression method takes part in training. Every worker has a copy, and they are called alike."""

    @abstractmethod
    def after_step(self, model: nn.Module, progress: float) -> None:
        """`progress` rises to exactly 1."""

    def has_compressed(self, progress: float) -> bool:
        """Until it has, a good score is no reason to stop."""
        return True


@dataclass(frozen=True)
class TrainLimits:
    """Training ends at whichever bound comes first. The learning rate falls to zero by the first two."""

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
    progress: float
    examples: int
    seconds: float
    losses: tuple[tuple[int, float], ...]
    scores: tuple[tuple[int, float], ...]
    weights: bytes | None
    """Where a checkpoint is due."""


class TrainState:
    def __init__(
        self, model: nn.Module, limits: TrainLimits, hooks: Sequence[Hook], epoch: int, validate: Validate | None
    ) -> None:
        self._model, self._stint, self._hooks, self._epoch, self._validate = model, limits, hooks, epoch, validate
        self._leads = not dist.is_initialized() or dist.get_rank() == 0
        self.progress, self._seen = limits.progress, 0
        self._started = self._reported = self._saved = monotonic()
        self._recent: list[float] = []
        self._losses: list[tuple[int, float]] = []
        self._scores: list[tuple[int, float]] = []
        self._validating_seconds = 0.0
        self._best: tuple[float, int, dict[str, torch.Tensor]] | None = None

    def reached(self, examples: int) -> float:
        """The share of the stint that is over once so many more examples are seen."""
        by_time = (monotonic() - self._started) / max(self._stint.seconds, 1e-3)
        return min(max((self._seen + examples) / self._stint.examples, by_time), 1.0)

    def after_step(self, examples: int, reached: float, loss: float | None) -> Report | None:
        limits, before = self._stint, self._stint.start + self._seen
        self._seen += examples
        self._advance(1.0 if reached == 1 else limits.progress + (1 - limits.progress) * reached)
        epoch_ended = (before + examples) // self._epoch > before // self._epoch
        if (epoch_ended and self.progress < 1) or (self.progress == 1 and self._best):
            self._end_epoch()
        self._recent += [] if loss is None else [loss]
        on_the_curve = bool(self._recent) and (self.progress == 1 or reached * _CURVE_POINTS >= len(self._losses) + 1)
        if on_the_curve:
            self._losses.append((self._seen, sum(self._recent) / len(self._recent)))
            self._recent.clear()
        now, weights = monotonic(), None
        if self.progress == 1:
            self._model.eval().zero_grad()
        elif limits.checkpoints and self._leads and now - self._saved >= _CHECKPOINT_SECONDS[not epoch_ended]:
            weights, self._saved = save_weights(self._model), now
        elif not on_the_curve and now - self._reported < _REPORT_SECONDS:
            return None
        self._reported = now
        return Report(self.progress, self._seen, now - self._started, tuple(self._losses), tuple(self._scores), weights)

    def _advance(self, progress: float) -> None:
        self.progress = progress
        for hook in self._hooks:
            hook.after_step(self._model, progress)

    def _end_epoch(self) -> None:
        limits, score = self._stint, self._score()
        if math.isnan(score):
            return
        self._scores.append((self._seen, score))
        if not all(hook.has_compressed(self.progress) for hook in self._hooks):
            return
        merit = limits.direction * score
        stops = limits.score is not None and merit >= limits.direction * limits.score
        if limits.patience:
            if self._best is None or merit > self._best[0]:
                self._best = merit, len(self._scores), deepcopy(self._model.state_dict())
            stops |= len(self._scores) - self._best[1] >= limits.patience or self.progress == 1
            if stops:
                self._model.load_state_dict(self._best[2])
        if stops:
            self._advance(1.0)

    def _score(self) -> float:
        """The first worker's, on the whole validation set, so that all workers stop together. NaN if it is skipped."""
        if self._validate is None:
            return math.nan
        score, begun = torch.tensor(math.nan, dtype=torch.float64), monotonic()
        next_one = self._stint.validation_seconds
        affordable = self._validating_seconds + next_one < _VALIDATION_SHARE * (begun - self._started)
        if self._leads and (affordable or not next_one):
            modes = [(module, module.training) for module in self._model.modules()]
            with torch.no_grad():
                score.fill_(self._validate(self._model.eval()))
            for module, training in modes:
                module.training = training
            self._validating_seconds += monotonic() - begun
        if dist.is_initialized():
            dist.broadcast(score, 0)
        return float(score)
