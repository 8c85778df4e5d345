"""Reconstruction: refits the layers of a pruned model, so that they compute what the original's did."""

from automc.policies.pruning._affine import Affine, damping_of, input_scales
from automc.policies.pruning._capture import (
    LayerCapture,
    StopCapture,
    capture_layers,
    finite_rows,
    grid_of,
    refittable,
    rows_at,
)
from automc.policies.pruning._prefix_cache import PrefixCache
from automc.policies.pruning._reconstructor import Reconstructor, bfloat16_products, sample_positions

__all__ = [
    "Affine",
    "LayerCapture",
    "PrefixCache",
    "Reconstructor",
    "StopCapture",
    "bfloat16_products",
    "capture_layers",
    "damping_of",
    "finite_rows",
    "grid_of",
    "input_scales",
    "refittable",
    "rows_at",
    "sample_positions",
]
