"""The latency table of a language model: the time that a generated token takes for each weight, by type."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from automc.core import GGML_TYPES, ModelFile, block_of
from automc.runtimes import LatencyTimer, timed_tokens
from automc.runtimes.gguf import GgufFormat

# A file of so many weights is beyond any cache, as the whole model is.
_TIMED_WEIGHTS = 100_000_000
_LEAST_SHARE = 0.25


def measure_rates(
    form: GgufFormat, options: Mapping[str, Sequence[str]], timer: LatencyTimer, seconds: float
) -> dict[str, float]:
    """Times a file of zeros for each type, in which every matrix that can take it does, and solves for the rates."""
    layout = form.layout
    in_blocks = (sum(layout.macs_of(name) for name in options if block_of(name) == at) for at in range(layout.blocks))
    blocks = 1 + sum(total < _TIMED_WEIGHTS for total in accumulate(in_blocks))
    modules = [name for name in options if (block_of(name) or 0) < blocks]
    kinds = [each for each in GGML_TYPES if any(each in options[name] for name in modules)]
    mixtures = [{name: each if each in options[name] else options[name][0] for name in modules} for each in kinds]

    def file_of(types: dict[str, str]) -> ModelFile:
        def zeros(name: str) -> Tensor:
            shape, kind = layout.shapes[name], types.get(name.removesuffix(".weight"))
            if kind is None:
                return torch.zeros(shape)
            return torch.zeros(shape[0], GGML_TYPES[kind].row_bytes(shape[1]), dtype=torch.uint8)

        return form.write(types, zeros)

    timings = timer.in_turn([(file_of(types), timed_tokens()) for types in mixtures], seconds)
    weights = [
        [sum(layout.macs_of(name) for name in types if types[name] == each) for each in kinds] for types in mixtures
    ]
    times = np.array([timing.ms for timing in timings])
    rates = np.linalg.lstsq(np.array(weights, float), times)[0]
    # A type that few weights can take is measured poorly.
    return dict(zip(kinds, np.maximum(rates, _LEAST_SHARE * times.min() / sum(weights[0])).tolist(), strict=True))
