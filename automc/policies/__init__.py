"""Applying a Policy: pruning, repair and quantization."""

from automc.policies._pruner import Pruned, Pruner
from automc.policies._ranking import RANKINGS, Ranking
from automc.policies._rounding import outputs_with_int8

__all__ = ["RANKINGS", "Pruned", "Pruner", "Ranking", "outputs_with_int8"]
