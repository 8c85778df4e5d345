"""Reconstruction: refits the layers of a pruned model, so that they compute what the original's did."""

from automc.policies.pruning._affine import Affine
from automc.policies.pruning._capture import LayerCapture, capture_layers, tappable
from automc.policies.pruning._reconstructor import Reconstructor, sample_positions

__all__ = ["Affine", "LayerCapture", "Reconstructor", "capture_layers", "sample_positions", "tappable"]
