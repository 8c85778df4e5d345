"""Applying a Policy: pruning, repair, quantization and sparsity."""

from automc.policies._hooks import training_hooks
from automc.policies._pruner import Pruned, Pruner
from automc.policies._ranking import RANKINGS, Ranking
from automc.policies._rounding import outputs_with_int8
from automc.policies._shipping import Exporter
from automc.policies._simulation import convert, restore

__all__ = [
    "RANKINGS",
    "Exporter",
    "Pruned",
    "Pruner",
    "Ranking",
    "convert",
    "outputs_with_int8",
    "restore",
    "training_hooks",
]
