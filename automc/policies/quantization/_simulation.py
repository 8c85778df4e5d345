"""Gives a model's layers their quantizers, and takes them away again. The model stays of the user's own class."""

import json
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Artifact, Policy, Scheme
from automc.graph import apply_plan
from automc.models import forward, load_weights
from automc.policies._factors import factor_weights, split_layers
from automc.policies.quantization._quantizer import Quantizer
from automc.runtimes import ACTIVATION_LEVELS, WEIGHT_LEVELS, QuantizedWeight


def new_quantizers(model: nn.Module, policy: Policy, scheme: Scheme) -> dict[str, Quantizer]:
    """A quantizer for each layer that is not plain float or int8, or for each of the factors that it is to have.

    A transposed convolution is always plain.
    """
    quantizers: dict[str, Quantizer] = {}
    for name, layer in scheme.coded(policy).items():
        module: Any = model.get_submodule(name)
        if not isinstance(module, nn.modules.conv._ConvTransposeNd):
            weights = factor_weights(name, module, layer.rank) if layer.rank else {name: module.weight}
            quantizers |= {each: Quantizer(weights[each], layer, scheme) for each in weights}
    return quantizers


def attach(model: nn.Module, quantizers: Mapping[str, Quantizer]) -> None:
    for name, quantizer in quantizers.items():
        layer = model.get_submodule(name)
        layer.quantizer = quantizer
        # torch's parametrizations would rename the weight, and a model that has them cannot be pickled.
        layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # An attribute hides the parameter of the same name.
    vars(layer)["weight"] = layer.quantizer(layer.weight)
    try:
        return type(layer).forward(layer, layer.quantizer.round_input(inputs), *args, **kwargs)
    finally:
        del vars(layer)["weight"]


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: layer for name, layer in model.named_modules() if isinstance(getattr(layer, "quantizer", None), Quantizer)
    }


@torch.no_grad()
def convert(model: nn.Module, for_export: bool = True) -> tuple[nn.Module, dict[str, QuantizedWeight]]:
    """A model with rounded weights in place of its quantizers, and how each such layer is stored.

    For export, a layer with input scales multiplies its input by them. Otherwise they are folded into its weight.
    """
    if not quantized_layers(model):
        return model, {}
    model, stored = deepcopy(model), {}
    for name, layer in quantized_layers(model).items():
        stored[name] = layer.quantizer.stored(layer.weight)
        weight, scales = layer.quantizer(layer.weight), layer.quantizer.input_scales
        del layer.quantizer, layer.forward
        if for_export and scales is not None:
            weight, layer.forward = weight / scales, partial(_forward_scaled, layer, scales)
        layer.weight = nn.Parameter(weight)
    return model, stored


def _forward_scaled(layer: Any, scales: Tensor, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return type(layer).forward(layer, inputs * scales, *args, **kwargs)


def restore(original: nn.Module, artifact: Artifact) -> nn.Module:
    """A new model, as it was when it was saved. `original` gives the architecture."""
    model = apply_plan(original, artifact.manifest.surgery)
    quantizers = new_quantizers(model, artifact.policy, artifact.manifest.scheme)
    split_layers(model, artifact.policy.ranks)
    attach(model, quantizers)
    saved = artifact.weights.read()
    header = saved[8 : 8 + int.from_bytes(saved[:8], "little")]
    for name, layer in quantized_layers(model).items():
        if json.dumps(f"{name}.quantizer.input_scales").encode() in header:
            layer.quantizer.equalise(layer.weight, torch.ones(layer.weight.shape[1]))
    load_weights(model, saved)
    return model


@torch.no_grad()
def outputs_with_int8(model: nn.Module, name: str, inputs: Any) -> list[Tensor]:
    """The model's outputs when this layer's weights and input are rounded. The model is left as it was."""
    layer: Any = model.get_submodule(name)
    weight = layer.weight.data
    output_axis = 1 if getattr(layer, "transposed", False) else 0
    within_an_output = [axis for axis in range(weight.ndim) if axis != output_axis]
    scales = weight.abs().amax(within_an_output, keepdim=True).clamp_min(1e-12) / WEIGHT_LEVELS
    layer.weight.data = (weight / scales).round() * scales
    try:
        with layer.register_forward_pre_hook(lambda _, args: (*map(_rounded, args[:1]), *args[1:])):
            return forward(model, inputs)
    finally:
        layer.weight.data = weight


def _rounded(tensor: Tensor) -> Tensor:
    low, high = tensor.nan_to_num(0, 0, 0).aminmax()
    scale = (high.clamp_min(0) - low.clamp_max(0)).clamp_min(1e-6) / ACTIVATION_LEVELS
    return (tensor / scale).round_().mul_(scale)
