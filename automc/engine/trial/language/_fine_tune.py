"""Distils a quantized language model's scales and norms, on the user's text and on text that the original writes."""

from collections.abc import Iterator
from itertools import count
from math import inf
from statistics import fmean
from time import monotonic

import safetensors.torch
import torch
from torch import Tensor

from automc.engine.planning import Placement, TrialRequest
from automc.engine.trial._training_settings import device_of
from automc.engine.trial.language._workload import LanguageWorkload, held_in_memory
from automc.models.language import sample_text
from automc.policies.gguf import TrainableModel
from automc.search_spaces import TensorTypes
from automc.trainers import Report, TokenDistiller

# One window in so many is the original's own text, so that the scales do not come to suit the user's domain alone.
OWN_TEXT_PERIOD = 3
OWN_TEXT_LENGTH = 128
_MOST_PASSES = 4
_TEXTS_AT_ONCE, _WINDOWS_AT_ONCE = 64, 4
_REPORT_SECONDS, _CHECKPOINT_SECONDS = 15.0, 60.0


class ScaleTuner:
    """One fine-tune. An example is a window of tokens."""

    def __init__(
        self, workload: LanguageWorkload, placement: Placement, tensors: dict[str, Tensor], types: TensorTypes
    ) -> None:
        self._workload, self._settings = workload, workload.config.train
        self._device = device_of(workload.config) if placement.gpus else "cpu"
        streamed = workload.teacher(self._device)
        resident = held_in_memory(streamed)
        self._teacher, self._can_write = resident or streamed, resident is not None
        layout, recompute = workload.space.layout, self._settings.recompute
        self._model = TrainableModel(layout, tensors, types, streamed.dtype, recompute).to(self._device)

    def tensors(self) -> dict[str, Tensor]:
        return self._model.tensors()

    def run(self, request: TrialRequest, deadline: float) -> Iterator[Report]:
        settings, started = self._settings, monotonic()
        batch = settings.batch_size if "batch_size" in settings.model_fields_set else 1
        done = request.checkpoint.progress if request.checkpoint else 0.0
        seconds = max(min(deadline - started, (1 - done) * (settings.stop.time or inf)), 1e-3)
        passes = request.epochs or (inf if self._can_write else _MOST_PASSES)
        most = (1 - done) * min(passes * len(self._workload.train), batch * (settings.stop.steps or inf))
        distiller = TokenDistiller(self._model, self._teacher.head(), settings.lr)

        curve: list[tuple[int, float]] = []
        losses: list[float] = []
        share, reported, saved = 0.0, started, started
        for seen, (tokens, states) in enumerate(self._examples(request.examples, most), 1):
            losses.append(distiller.backward(tokens, states))
            now, before = monotonic(), share
            is_last = seen >= most or now - started >= seconds
            if seen % batch and not is_last:
                continue
            share = min(max(seen / most, (now - started) / seconds), 1.0)
            distiller.step(done + (1 - done) * (before + share) / 2)
            if is_last or now > reported + _REPORT_SECONDS:
                curve.append((seen, fmean(losses)))
                weights, losses, reported = None, [], now
                if not is_last and now > saved + _CHECKPOINT_SECONDS:
                    weights, saved = safetensors.torch.save(self.tensors()), now
                yield Report(done + (1 - done) * share, seen, now - started, tuple(curve), (), weights)
            if is_last:
                return

    def _examples(self, seen: int, most: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Tokens, and the teacher's states for them. `seen` came before, so that a later round gets other text."""
        seed = self._workload.config.seed + seen
        users, own = self._users_text(seed), self._own_text(seed, most)
        for at in count(1):
            is_used_up = seen + at > _MOST_PASSES * len(self._workload.train)
            yield next(own if self._can_write and (is_used_up or at % OWN_TEXT_PERIOD == 0) else users)

    def _users_text(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        train, random = self._workload.train, torch.Generator().manual_seed(seed)
        while True:
            for rows in torch.randperm(len(train), generator=random).split(_WINDOWS_AT_ONCE):
                windows = list(train[rows].split(1))
                yield from zip(windows, self._teacher.hidden_states(windows), strict=True)

    def _own_text(self, seed: int, most: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Short texts are far cheaper to write than long ones, so several of them make one example."""
        workload = self._workload
        length = min(OWN_TEXT_LENGTH, workload.train.shape[1])
        together = workload.train.shape[1] // length
        texts = together * int(max(min(_TEXTS_AT_ONCE / together, most / OWN_TEXT_PERIOD), 1))
        # Calibration has used the config's own seed.
        for own_seed in count(seed + 1):
            tokens, states = sample_text(self._teacher, workload.openings, workload.words, texts, length, own_seed)
            yield from zip(tokens.split(together), states.split(together), strict=True)
