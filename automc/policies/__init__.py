"""Applying a Policy: pruning, reconstruction, quantization and sparsity."""

from automc.policies._exporter import Exporter
from automc.policies._pruner import Pruned, Pruner
from automc.policies.importance import RANKINGS, Ranking
from automc.policies.quantization import convert, restore

__all__ = [
    "RANKINGS",
    "Exporter",
    "Pruned",
    "Pruner",
    "Ranking",
    "convert",
    "restore",
]
