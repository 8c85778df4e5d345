from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from automc.config import default_of, height_and_width
from automc.core import Choice, InputError, Policy, first_line
from automc.models import forward
from automc.policies.methods._method import UNMEASURED, CompressionMethod, MethodContext
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.search_spaces import CompressionChoice, Edits

_KEY = "data.image.size"
_SIZES_IN_A_RANGE = 9


@dataclass(frozen=True)
class _SizeChoice(CompressionChoice):
    """The side of the file's input."""

    baseline: int

    @property
    def uncompressed(self) -> int:
        return self.baseline

    def write(self, option: int, edits: Edits) -> None:
        edits.overrides[_KEY] = option

    def read(self, policy: Policy) -> int | None:
        size = policy.overrides.get(_KEY)
        return self._nearest(size) if isinstance(size, int) else None


class InputSize(CompressionMethod[_SizeChoice]):
    """A searched `data.image.size`, which changes the file's input, as a choice that the solver knows."""

    def choices(self, context: MethodContext) -> list[_SizeChoice]:
        searched = context.config.searched(_KEY)
        if searched is None:
            return []
        if isinstance(searched, Choice):
            sizes = searched.options
        else:
            sizes = tuple(np.linspace(searched.low, searched.high, _SIZES_IN_A_RANGE).round().astype(int).tolist())
        failures = _failures(context, sizes)
        if failures and isinstance(searched, Choice):
            raise InputError(
                f"{_KEY}: the model fails at {failures[0][0]}: {failures[0][1]}. "
                "For a vision transformer, use space.resolution"
            )
        sizes = tuple(size for size in sizes if size not in [failed for failed, _ in failures])
        if not all(isinstance(size, int) for size in sizes):
            return []  # Rectangles have no one order, so they are left to the controller.
        baseline = default_of(searched)
        options = tuple(sorted({*sizes, baseline}))
        areas = {size: (size / baseline) ** 2 for size in options}
        return [_SizeChoice(_KEY, options, baseline, cost_factors={"macs": areas, "latency_ms": areas})]

    def measure(self, choice: _SizeChoice, option: int, meter: SensitivityMeter) -> float:
        images: Any = F.interpolate(meter.inputs, (option, option), mode="bilinear", antialias=True)
        try:
            return meter.of_outputs(forward(meter.model, images))
        except Exception:  # Dense outputs, or a task's own divergence, may take only one size.
            return UNMEASURED


@torch.no_grad()
def _failures(context: MethodContext, sizes: Sequence[Any]) -> list[tuple[Any, str]]:
    """The sizes that the model cannot take, each with the cause. Searched arguments may build a model that can."""
    if context.config.searches_model_args:
        return []
    failures = []
    for size in sizes:
        try:
            forward(context.model, F.interpolate(context.example, height_and_width(size)))
        except Exception as error:  # A model that takes only some sizes may raise anything.
            failures.append((size, first_line(error)))
    return failures
