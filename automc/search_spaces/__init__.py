"""What may be chosen, with its costs and sensitivities."""

from automc.search_spaces._costs import CostModel, useless_widths
from automc.search_spaces._damage import Damage
from automc.search_spaces._latency import LatencyModel, LatencyTable, measure_latencies
from automc.search_spaces._menu import Knob, Menu, build_menu, excluded_layers
from automc.search_spaces._offer import DENSE
from automc.search_spaces._recovery import Recovery
from automc.search_spaces._requested import requested_policy
from automc.search_spaces._sensitivity import Sensitivities, measure_sensitivities
from automc.search_spaces._solver import solve
from automc.search_spaces._toll import Toll

__all__ = [
    "DENSE",
    "CostModel",
    "Damage",
    "Knob",
    "LatencyModel",
    "LatencyTable",
    "Menu",
    "Recovery",
    "Sensitivities",
    "Toll",
    "build_menu",
    "excluded_layers",
    "measure_latencies",
    "measure_sensitivities",
    "requested_policy",
    "solve",
    "useless_widths",
]
