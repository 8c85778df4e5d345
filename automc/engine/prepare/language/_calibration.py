"""Quantizes each matrix of a language model once for each of its types, a block at a time, into the run folder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from automc.config import Config
from automc.core import F16, block_of
from automc.data.text import spread
from automc.engine.prepare.language._resources import Speed
from automc.engine.trial.language._fine_tune import OWN_TEXT_LENGTH, OWN_TEXT_PERIOD
from automc.engine.trial.language._workload import LanguageWorkload, held_in_memory, products_dtype
from automc.models.language import Decoder, in_block, run_block, sample_text
from automc.policies.gguf import BlockJob, FisherStatistics, QuantizedMatrix, TableJob, measure_importance
from automc.runtimes.gguf import as_f16
from automc.store import TensorLog

Job = BlockJob | TableJob
JobRunner = Callable[[Iterable[Job]], Iterable[list[QuantizedMatrix]]]

# The shares of the time, which are larger where no training follows; and the forward passes that a token costs.
_HESSIAN_SHARE, _FISHER_SHARE, _ROUNDING_SHARE, _WITHOUT_TRAINING = 0.07, 0.02, 0.1, 2.5
_HESSIAN_PASSES, _FISHER_PASSES = 3.5, 4.0
_TOKENS_FOR_A_COLUMN, _MOST_TOKENS, _MOST_FISHER_TOKENS = 24, 65_536, 8192
_FEWEST_OWN_TEXTS, _MOST_OWN_TEXTS = 8, 128


def run_job(job: Job, config: Config, device: str) -> list[QuantizedMatrix]:
    return job.run(products_dtype(config, device), device)


class Calibration:
    """The text and the statistics are made only if something still needs them, which after a resume may be nothing."""

    def __init__(self, workload: LanguageWorkload, decoder: Decoder, speed: Speed, seconds: float) -> None:
        """`seconds` is all the time that the search has left."""
        self._workload, self._decoder, self._speed = workload, decoder, speed
        self._seconds = seconds * (_WITHOUT_TRAINING if workload.config.train.epochs == 0 else 1)

    def affordable_types(self) -> int:
        """How many types there is time to quantize each matrix to."""
        return max(int(_ROUNDING_SHARE * self._seconds / self._speed.type_seconds), 2)

    @cached_property
    def statistics(self) -> FisherStatistics:
        tokens = min(_FISHER_SHARE * self._seconds / _FISHER_PASSES / self._speed.token_seconds, _MOST_FISHER_TOKENS)
        chosen = spread(torch.arange(len(self._batches)), int(tokens / self._workload.train.shape[1]))
        return measure_importance(self._decoder, [self._batches[at] for at in chosen])

    def fill(
        self, log: TensorLog, types: Mapping[str, Sequence[str]], run: JobRunner, step: Callable[[int, int], None]
    ) -> None:
        """Makes whichever of these types `log` lacks. F16 needs no job."""
        lacking = {
            name: [each for each in some if each not in (F16, *log.matrices.get(name, ()))]
            for name, some in types.items()
        }
        if any(lacking.values()):
            log.removals = log.removals or self.statistics.removals
            total = len({name if block_of(name) is None else block_of(name) for name, some in lacking.items() if some})
            for done, results in enumerate(run(self._jobs(lacking)), 1):
                log.append((each.module, each.type, each.packed.numpy().data, each.sensitivity) for each in results)
                step(done, total)
        in_f16 = [name for name, some in types.items() if F16 in some and F16 not in log.matrices.get(name, ())]
        log.append((name, F16, as_f16(self._decoder.weights(f"{name}.weight")).numpy().data, 0.0) for name in in_f16)

    @cached_property
    def _batches(self) -> list[Tensor]:
        """The calibration batches.

        Each has about a window's tokens: the user's, and then the original's own, which guard other domains.
        """
        workload, length = self._workload, self._workload.train.shape[1]
        widest = max(columns for _, columns in self._decoder.layout.matrices.values())
        affordable = _HESSIAN_SHARE * self._seconds / _HESSIAN_PASSES / self._speed.token_seconds
        tokens = int(min(affordable, _TOKENS_FOR_A_COLUMN * widest, _MOST_TOKENS))
        own_length = min(OWN_TEXT_LENGTH, length)
        own_tokens = max(tokens // OWN_TEXT_PERIOD, tokens - workload.train.numel())
        texts, own = min(own_tokens // own_length, _MOST_OWN_TEXTS), []
        if texts >= _FEWEST_OWN_TEXTS and (writer := held_in_memory(self._decoder)):
            written, _ = sample_text(writer, workload.openings, workload.words, texts, own_length, workload.config.seed)
            own, tokens = list(written.split(length // own_length)), tokens - written.numel()
        return [*spread(workload.train, max(tokens // length, 2)).split(1), *own]

    def _jobs(self, types: Mapping[str, Sequence[str]]) -> Iterator[Job]:
        decoder, layout, found = self._decoder, self._decoder.layout, self.statistics
        for name, hessian in found.table_hessians.items():
            if types[name]:
                weight = decoder.weights(f"{name}.weight")
                yield TableJob(name, weight, hessian, found.tokens, {name: found.row_weights[name]}, types)
        streams = decoder.embed(self._batches)
        for index in range(layout.blocks):
            rows = {name: each for name, each in found.row_weights.items() if block_of(name) == index}
            if any(types[name] for name in rows):
                inputs = [stream.to("cpu", decoder.dtype) for stream in streams]
                yield BlockJob(layout, index, in_block(layout, decoder.weights, index), inputs, rows, types)
            if index + 1 < layout.blocks:
                weights = decoder.block(index)
                streams = [run_block(layout, stream, weights) for stream in streams]
