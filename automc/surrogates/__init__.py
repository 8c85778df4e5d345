"""Surrogate models of a point's cost, divergence, recovery in training and score, and their priors."""

from automc.surrogates import _priors as priors
from automc.surrogates._cost import CostModel
from automc.surrogates._divergence import DivergenceModel
from automc.surrogates._latency import LatencyModel, LatencyTable, measure_latencies
from automc.surrogates._recovery import FineTune, RecoveryModel
from automc.surrogates._score_drop import ScoreDropModel

__all__ = [
    "CostModel",
    "DivergenceModel",
    "FineTune",
    "LatencyModel",
    "LatencyTable",
    "RecoveryModel",
    "ScoreDropModel",
    "measure_latencies",
    "priors",
]
