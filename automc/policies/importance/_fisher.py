"""Ranks channels, and predicts the divergence that their removal causes, from the Fisher information.

This is Optimal Brain Surgeon on the model's divergence, with each linear layer's Fisher matrix taken as a Kronecker
product (Martens and Grosse, 2015; van der Ouderaa et al., The LLM Surgeon, 2024). Unlike theirs, a token counts among
the inputs by the size of its gradient, since a classifier's last layers matter at one token only.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Group, Layer, Structure
from automc.models import forward
from automc.policies.importance._ranking import Ranking
from automc.policies.importance._readers import Reader, is_invertible
from automc.policies.importance._reconstruction import eliminate
from automc.policies.pruning import bfloat16_products, finite_rows, refittable

Divergence = Callable[[list[Tensor], list[Tensor]], Tensor]
"""That of some outputs from the original's."""

# As shares of the mean variance. Without them, a direction that the sample lacks would seem to cost nothing.
_INPUT_DAMPING, _GRADIENT_DAMPING = 0.02, 0.1
_PERTURBATION = 0.003


class FisherFactors:
    """The two Kronecker factors of a linear layer's Fisher matrix, summed over batches."""

    def __init__(self, layer: Layer) -> None:
        self._input_products = torch.zeros(layer.inputs, layer.inputs)
        self._gradient_products = torch.zeros(layer.outputs, layer.outputs)
        self._mean = torch.zeros(layer.inputs)
        self._batches, self.weight = 0, 0.0

    def add(self, inputs: Tensor, gradients: Tensor) -> None:
        inputs, gradients = finite_rows(inputs.flatten(0, -2), gradients.flatten(0, -2))
        weights = gradients.norm(dim=1, keepdim=True)
        self._batches += 1
        if not (weight := float(weights.sum())):
            return
        # Pooled as by Chan et al. (1979). A mean that is taken off afterwards leaves rounding errors, which in bfloat16
        # exceed the variance of a class token and make the matrix indefinite.
        mean, share = (inputs * weights).sum(0) / weight, weight / (self.weight + weight)
        between = (mean - self._mean) * sqrt(self.weight * share)
        rows = torch.cat([(inputs - mean) * weights.sqrt(), between[None]])
        self._input_products.addmm_(rows.T, rows)
        self._gradient_products.addmm_(gradients.T, gradients)
        self._mean.lerp_(mean, share)
        self.weight += weight

    def of_inputs(self) -> Tensor:
        return _damped(self._input_products / self.weight, _INPUT_DAMPING)

    def of_gradients(self) -> Tensor:
        return _damped(self._gradient_products / self._batches, _GRADIENT_DAMPING)


def measure_fisher(
    model: nn.Module,
    structure: Structure,
    batches: Iterable[Any],
    divergence: Divergence,
    out_of_time: Callable[[], bool],
) -> dict[str, FisherFactors]:
    """The Fisher factors of each layer that `by_fisher` can use.

    They are measured on the first batch and as many more as there is time for.
    """
    usable = {
        name
        for name in refittable(structure)
        if type(model.get_submodule(name)) is nn.Linear and structure.layers[name].calls == 1
        if is_invertible(structure.layers[name])
    }
    groups = [group for group in structure.groups.values() if _is_covered(group, usable)]
    factors = {name: FisherFactors(structure.layers[name]) for group in groups for name in group.readers}
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def watch(name: str, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # A term of its own has a gradient even where the weights are frozen, or the output is changed in place.
        term = torch.zeros_like(output, requires_grad=True)
        seen[name] = args[0].detach(), term
        return output + term

    generator = torch.Generator().manual_seed(0)
    with ExitStack() as hooks, torch.enable_grad(), bfloat16_products():
        for name in factors:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(watch, name)))
        for batch in batches:
            outputs = forward(model, batch)
            if not seen:
                break
            terms = [term for _, term in seen.values()]
            gradients = torch.autograd.grad(_projection(outputs, divergence, generator), terms, materialize_grads=True)
            for (name, (inputs, _)), gradient in zip(seen.items(), gradients, strict=True):
                factors[name].add(inputs, gradient)
            if out_of_time():
                break
    return {name: each for name, each in factors.items() if each.weight > 0}


@torch.no_grad()
def by_fisher(
    model: nn.Module, structure: Structure, factors: Mapping[str, FisherFactors], out_of_time: Callable[[], bool]
) -> dict[str, Ranking]:
    """Ranks the groups whose readers all have `factors`, while there is time."""
    rankings = {}
    for name, group in structure.groups.items():
        if _is_covered(group, set(factors)) and not out_of_time():
            readers = [_FisherReader(model, structure.layers[layer], factors[layer]) for layer in group.readers]
            rankings[name] = replace(eliminate(group, readers), predicts_divergence=True)
    return rankings


class _FisherReader(Reader):
    """A reader whose squared error is the model's divergence, to second order."""

    def __init__(self, model: nn.Module, layer: Layer, factors: FisherFactors) -> None:
        self._layer, self.covariance = layer, factors.of_inputs()
        weight = model.get_parameter(f"{layer.name}.weight")
        self.matrix = weight.T @ torch.linalg.cholesky(factors.of_gradients() / 2)


def _is_covered(group: Group, layers: set[str]) -> bool:
    """Whether these layers' factors can rank the group.

    Under a layer norm, removing a channel changes more than its readers' inputs.
    """
    return bool(group.readers) and group.readers.keys() <= layers and not group.normalised


def _projection(outputs: list[Tensor], divergence: Divergence, generator: torch.Generator) -> Tensor:
    """The outputs along a random direction, whose variance is about the divergence's curvature.

    The direction is the divergence's gradient after a random perturbation, so a task needs no second derivative.
    """
    original = [output.detach() for output in outputs]
    differentiable = [at for at, output in enumerate(outputs) if output.grad_fn]
    deltas = {at: _perturbation(original[at], generator).requires_grad_() for at in differentiable}
    perturbed = [each + deltas[at] if at in deltas else each for at, each in enumerate(original)]
    found = torch.autograd.grad(divergence(perturbed, original), list(deltas.values()), materialize_grads=True)
    noise, slopes = (torch.cat([each.detach().flatten() for each in side]) for side in (deltas.values(), found))
    # The squared length that is wanted is the curvature's trace, of which this is Hutchinson's estimate.
    trace = (noise * slopes).sum().clamp_min(0) / noise.square().mean()
    along = sum((outputs[at] * slope).sum() for at, slope in zip(deltas, found, strict=True))
    return along * trace.sqrt() / slopes.norm().clamp_min(1e-30)


def _perturbation(output: Tensor, generator: torch.Generator) -> Tensor:
    """Small random noise for an output. It is relative for probabilities, which must stay positive."""
    size = output if output.min() >= 0 else output.square().mean().sqrt()
    return _PERTURBATION * size * torch.randn(output.shape, generator=generator)


def _damped(covariance: Tensor, share: float) -> Tensor:
    covariance.diagonal().add_(share * covariance.diagonal().mean() + 1e-30)
    return covariance
