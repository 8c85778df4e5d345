"""Surrogate models of a point's cost, divergence, recovery in training and score, and their priors."""

from automc.surrogates import _priors as priors
from automc.surrogates._cost import CostModel
from automc.surrogates._divergence import DivergenceModel
from automc.surrogates._evidence import Evidence, regime_of
from automc.surrogates._latency import LatencyModel, LatencyTable, measure_latencies
from automc.surrogates._recovery import FineTune, RecoveryModel
from automc.surrogates._score_drop import Drop, ScoreDropModel
from automc.surrogates._search_priors import SearchPriors

__all__ = [
    "CostModel",
    "DivergenceModel",
    "Drop",
    "Evidence",
    "FineTune",
    "LatencyModel",
    "LatencyTable",
    "RecoveryModel",
    "ScoreDropModel",
    "SearchPriors",
    "measure_latencies",
    "priors",
    "regime_of",
]
