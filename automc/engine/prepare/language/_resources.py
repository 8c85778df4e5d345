"""What a language model will take of this machine: time, memory and disk. What cannot fit is refused at once."""

import shutil
import tempfile
from dataclasses import dataclass
from math import ceil, prod
from pathlib import Path
from timeit import timeit

import torch

from automc.config import Config
from automc.core import DecoderLayout, InputError, block_of
from automc.engine.trial.language._workload import free_memory
from automc.models.language import Decoder, run_block

_TIMED_TOKENS, _FEWEST_TIMINGS, _TIMING_SECONDS = 128, 10, 0.3
# To round one weight to one type, as forward passes of one token through it, or else in seconds on one core.
_ROUNDING_PASSES, _LEAST_ROUNDING_SECONDS = 3000, 1e-7
# A guess: a GPU waits for the launches of each column's kernels, which serve a few thousand weights.
_LEAST_GPU_ROUNDING_SECONDS = 3e-8
# Bytes for each weight: the baseline, and the matrices and files of `apply` or of a search; the teacher adds its own.
_DISK_TO_APPLY, _DISK_TO_SEARCH, _DISK_FOR_THE_TEACHER, _SCRATCH = 5, 13, 2, 3
# The baseline, the preset, calibration and one trial, at their smallest, in tokens of a forward pass.
_FEWEST_TOKENS = 20_000
_STARTING_SECONDS = 25.0
_LIBRARIES_BYTES, _WORKING_BYTES = 10**9, 5 * 10**8


@dataclass(frozen=True)
class Speed:
    """How long PyTorch takes over the model here, with all its threads."""

    token_seconds: float
    """For one token's forward pass."""
    type_seconds: float
    """To round every matrix to one type."""

    @classmethod
    def measure(cls, decoder: Decoder) -> "Speed":
        layout, weights = decoder.layout, decoder.block(0)
        stream = torch.randn(1, _TIMED_TOKENS, layout.width, device=decoder.device)
        times: list[float] = []
        # Threads that have just started can be a hundred times slower, for a while.
        while len(times) < _FEWEST_TIMINGS or sum(times) < _TIMING_SECONDS:
            times.append(timeit(lambda: float(run_block(layout, stream, weights).sum()), number=1))
        seconds = min(times)
        timed = sum(layout.macs_of(name) for name in layout.matrices if block_of(name) == 0)
        per_weight = seconds / _TIMED_TOKENS / timed
        rounding = _ROUNDING_PASSES * per_weight
        if decoder.device == "cpu":
            rounding = max(rounding, _LEAST_ROUNDING_SECONDS / torch.get_num_threads())
        else:
            rounding = max(rounding, _LEAST_GPU_ROUNDING_SECONDS)
        return cls(per_weight * layout.macs(), rounding * layout.params())

    def require_time(self, config: Config, seconds_left: float) -> None:
        needed = _STARTING_SECONDS + _FEWEST_TOKENS * self.token_seconds + 2 * self.type_seconds
        if needed > seconds_left:
            minutes = ceil(2 * (config.search.time - seconds_left + needed) / 60)
            raise InputError(
                f"search.time is too short to quantize this model here. It needs about search.time={minutes}m"
            )


def require_room(config: Config, decoder: Decoder, length: int, searches: bool) -> None:
    """Checks that memory and disk suffice. `length` is that of a window. A cluster's workers are not checked."""
    layout, weights, trains = decoder.layout, decoder.layout.params(), config.train.epochs != 0
    # llama.cpp holds the F16 file beside two others while they are timed.
    _require_memory("Quantizing", max(3.5 * weights, job_bytes(layout)), "cpu", "Use a larger machine.")
    if trains and not config.cluster.address:
        widest = max(columns for _, columns in layout.matrices.values())
        blocks = 1 if config.train.recompute else layout.blocks
        activations = length * (blocks * (5 * widest + 24 * layout.width) + 2 * layout.vocabulary)
        needed = 2 * weights + decoder.dtype.itemsize * (2.5 * weights + activations)
        _require_memory("Fine-tuning", needed, decoder.device, "Set train.epochs=0, or try train.recompute=true.")

    stored = (_DISK_TO_SEARCH if searches else _DISK_TO_APPLY) + (_DISK_FOR_THE_TEACHER if trains else 0)
    written = {path.stat().st_ino: path.stat().st_size for path in config.output.rglob("*") if path.is_file()}
    folders = {Path(tempfile.gettempdir()): _SCRATCH * weights, config.output: stored * weights - sum(written.values())}
    for folder, size in folders.items():
        free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
        if size > free:
            raise InputError(f"This model needs {size / 1e9:,.1f} GB in {folder}, and {free / 1e9:,.1f} GB is free")


def job_bytes(layout: DecoderLayout) -> int:
    """What quantizing the largest matrix takes. Its Hessian is factored beside three copies."""
    widest = max(columns for _, columns in layout.matrices.values())
    return _WORKING_BYTES + 16 * widest**2 + 6 * max(map(prod, layout.matrices.values()))


def _require_memory(work: str, size: float, device: str, advice: str) -> None:
    needed, available = size + _LIBRARIES_BYTES, free_memory(device)
    if needed > available:
        raise InputError(
            f"{work} this model needs {needed / 1e9:,.1f} GB of {'GPU ' if device == 'cuda' else ''}memory, "
            f"and {available / 1e9:,.1f} GB is available. {advice}"
        )
