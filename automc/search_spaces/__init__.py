"""What may be chosen, with its costs and sensitivities."""

from automc.search_spaces._costs import CostModel, useless_widths
from automc.search_spaces._damage import DivergenceModel
from automc.search_spaces._latency import LatencyModel, LatencyTable, measure_latencies
from automc.search_spaces._menu import CompressionSpace, LayerChoice, build_menu, excluded_layers
from automc.search_spaces._offer import DENSE
from automc.search_spaces._recovery import RecoveryModel
from automc.search_spaces._requested import requested_policy
from automc.search_spaces._sensitivity import Sensitivities, measure_sensitivities
from automc.search_spaces._solver import solve
from automc.search_spaces._toll import ScoreDropModel

__all__ = [
    "DENSE",
    "CompressionSpace",
    "CostModel",
    "DivergenceModel",
    "LatencyModel",
    "LatencyTable",
    "LayerChoice",
    "RecoveryModel",
    "ScoreDropModel",
    "Sensitivities",
    "build_menu",
    "excluded_layers",
    "measure_latencies",
    "measure_sensitivities",
    "requested_policy",
    "solve",
    "useless_widths",
]
