from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F

from automc.config import default_of
from automc.core import Choice, Policy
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
        searched = next((each for each in context.config.hyperparameters() if each.name == _KEY), None)
        if searched is None:
            return []
        if isinstance(searched, Choice):
            sizes = searched.options
        else:
            sizes = tuple(np.linspace(searched.low, searched.high, _SIZES_IN_A_RANGE).round().astype(int).tolist())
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
        except Exception:  # A model that takes only one size may raise anything. A trial would name the cause.
            return UNMEASURED
