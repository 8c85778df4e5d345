"""Applying a Policy: pruning, repair, quantization and sparsity."""

from automc.policies._exporter import Exporter
from automc.policies._pruner import Pruned, Pruner
from automc.policies.importance import RANKINGS, Ranking
from automc.policies.quantization import convert, outputs_with_int8, restore, training_hooks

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
