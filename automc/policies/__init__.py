"""Applying a Policy: pruning, reconstruction, low-rank factors, quantization and sparsity."""

from automc.policies._exporter import Exporter
from automc.policies._factors import is_plain_convolution, merge_factors, vertical_factors
from automc.policies._pruner import Pruned, Pruner
from automc.policies.importance import RANKINGS, Ranker, Ranking, by_fisher, measure_fisher
from automc.policies.pruning import bfloat16_products
from automc.policies.quantization import convert, restore

__all__ = [
    "RANKINGS",
    "Exporter",
    "Pruned",
    "Pruner",
    "Ranker",
    "Ranking",
    "bfloat16_products",
    "by_fisher",
    "convert",
    "is_plain_convolution",
    "measure_fisher",
    "merge_factors",
    "restore",
    "vertical_factors",
]
