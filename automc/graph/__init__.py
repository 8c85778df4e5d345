"""A model's structure: its layers, its groups of coupled channels and its residual blocks."""

from automc.graph._count import count_macs, count_params
from automc.graph._groups import Group
from automc.graph._layers import LAYER_FUNCTIONS, Layer
from automc.graph._structure import Block, Structure, analyse
from automc.graph._surgery import operate
from automc.graph._trace import function_name

__all__ = [
    "LAYER_FUNCTIONS",
    "Block",
    "Group",
    "Layer",
    "Structure",
    "analyse",
    "count_macs",
    "count_params",
    "function_name",
    "operate",
]
