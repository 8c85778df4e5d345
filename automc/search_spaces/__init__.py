"""What may be chosen for a model, and the solver that chooses. Plain values only: no model and no torch."""

from automc.search_spaces._choices import (
    DENSE,
    REMOVED,
    WHOLE,
    CompressionChoice,
    Edits,
    FactorsChoice,
    FormatChoice,
    WidthChoice,
)
from automc.search_spaces._requested import requested_policy
from automc.search_spaces._solver import Prices, pareto_front, price_options, solve
from automc.search_spaces._space import Architecture, CompressionSpace, excluded_layers
from automc.search_spaces._tensor_types import TensorTypes, TypeSpace, types_of

__all__ = [
    "DENSE",
    "REMOVED",
    "WHOLE",
    "Architecture",
    "CompressionChoice",
    "CompressionSpace",
    "Edits",
    "FactorsChoice",
    "FormatChoice",
    "Prices",
    "TensorTypes",
    "TypeSpace",
    "WidthChoice",
    "excluded_layers",
    "pareto_front",
    "price_options",
    "requested_policy",
    "solve",
    "types_of",
]
