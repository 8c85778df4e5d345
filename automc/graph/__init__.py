"""A model's structure: its layers, its groups of coupled channels and its residual blocks."""

from automc.graph._analysis import analyse, find_layers_only
from automc.graph._counting import count_macs, count_params
from automc.graph._layers import LAYER_FUNCTIONS
from automc.graph._plan import apply_plan
from automc.graph._trace import function_name

__all__ = [
    "LAYER_FUNCTIONS",
    "analyse",
    "apply_plan",
    "count_macs",
    "count_params",
    "find_layers_only",
    "function_name",
]
