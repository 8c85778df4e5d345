"""Refits layers by least squares, so that a pruned model computes what the original did.

After He, Zhang and Sun (Channel Pruning, 2017): layers are refitted in order, each on the inputs that the pruned
model really gives it, and the last layer of a residual branch also makes up for the error in the shortcut. Unlike
theirs, the fit is pulled towards the existing weights, which lets a hundred images do, and narrowed layer norms get
a new scale and shift.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from automc.core import Layer, PruningPlan, Structure
from automc.policies.pruning._affine import Affine, damping_of, input_scales
from automc.policies.pruning._capture import (
    LayerCapture,
    Positions,
    StopCapture,
    capture_layers,
    finite_rows,
    grid_of,
    refittable,
    rows_at,
)

Rounder = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From a layer's weight, its outputs' gains and a sample of its centred inputs, the weight that can be stored."""

_ROWS_FOR_EACH_UNKNOWN = 12
_FEWEST_ROWS = 2048
_LARGEST_PRODUCT = 3e10
"""Bounds rows × unknowns², the work of one layer's fit."""
# The layer that ends a transformer's branch makes up for the whole cut, so it gets the rows, and the others few.
_LARGEST_PRODUCT_AT_A_BRANCH_END, _MOST_TOKENS_ELSEWHERE = 2.5e11, 4608
# The rows of one example are far from independent, so beside a small sample the existing weights also count as about
# this many examples. Tokens are of several kinds, and a fit to the common ones misleads a rare one, as a class token.
_PRIOR_EXAMPLES, _PRIOR_SEQUENCES, _LARGE_SAMPLE = 8, 32, 256


def sample_positions(capture: LayerCapture) -> Positions:
    """As many random positions as a fit of this layer should see, in random order."""
    unknowns = capture.layer.weights(capture.layer.inputs, 1)
    most = _LARGEST_PRODUCT / unknowns**2
    if capture.layer.over_sequence and capture.shortcut is not None:
        most = _LARGEST_PRODUCT_AT_A_BRANCH_END / unknowns**2
    elif capture.layer.over_sequence:
        most = min(most, _MOST_TOKENS_ELSEWHERE)
    rows = max(min(_ROWS_FOR_EACH_UNKNOWN * unknowns, int(most)), _FEWEST_ROWS)
    return _random_positions(grid_of(capture.output, capture.channel_axis), rows)


@contextmanager
def bfloat16_products() -> Iterator[None]:
    """A context in which matrix products round their factors to bfloat16, where the CPU has it, but sum in float32."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        yield
    finally:
        backend.fp32_precision = before


def _random_positions(grid: torch.Size, count: int) -> Positions:
    chosen = torch.randperm(grid.numel(), generator=torch.Generator().manual_seed(0))[:count]
    return torch.unravel_index(chosen, grid)


@dataclass(frozen=True)
class _Target:
    """What one call of a layer or a layer norm computed in the original, at some positions."""

    grid: torch.Size
    """That of the call's input. Where a model picks rows by their values, it may differ once that is pruned."""
    positions: Positions
    rows: Tensor


class _Regression(NamedTuple):
    """A layer's inputs in the pruned model and what it should make of them, with a weight for each such row."""

    patches: Tensor
    wanted: Tensor
    weights: Tensor


class Reconstructor:
    """Remembers what each layer of the original computed on a sample, and fits a pruned model to that."""

    def __init__(self, model: nn.Module, structure: Structure, inputs: Any) -> None:
        self._structure, self._inputs, self._examples = structure, inputs, len(tree_leaves(inputs)[0])
        self._targets: dict[str, list[_Target]] = defaultdict(list)
        with _hooked(model, structure.layer_norms, self._record_norm_target):
            self.outputs = capture_layers(model, structure, refittable(structure), inputs, self._record_target)

    def _record_target(self, capture: LayerCapture) -> None:
        positions, axis = sample_positions(capture), capture.channel_axis
        rows = rows_at(capture.output, axis, positions)
        if capture.shortcut is not None:
            rows += rows_at(capture.shortcut, axis, positions)
        self._targets[capture.layer.name].append(_Target(grid_of(capture.input, axis), positions, rows))

    def _record_norm_target(self, name: str, _norm: nn.Module, _args: Any, _kwargs: Any, output: Tensor) -> None:
        axis = self._structure.layer_norms[name]
        grid = grid_of(output, axis)
        positions = _random_positions(grid, _FEWEST_ROWS)
        self._targets[name].append(_Target(grid, positions, rows_at(output, axis, positions)))

    def refit(
        self,
        model: nn.Module,
        plan: PruningPlan,
        layers: Collection[str],
        rounders: Mapping[str, Rounder],
        needs_outputs: bool = True,
    ) -> list[Tensor]:
        """Refits `layers` of `model`, to which `plan` has been applied, in place. Returns its outputs on the sample."""
        structure = self._structure
        names = [name for name in structure.layers if name in layers and name in self._targets]
        remaining = dict(model.named_modules())
        norms = [name for name in structure.layer_norms if f"{name}.weight" in plan.kept and name in remaining]
        with _hooked(model, norms, partial(self._refit_norm, plan)):
            if repeated := [name for name in names if structure.layers[name].calls > 1]:
                # These change between their calls, so what lies after their first is fitted in a second pass.
                self._pass(model, plan, names, rounders, needs_outputs=False)
                names = [name for name in names[names.index(repeated[0]) :] if name not in repeated]
            return self._pass(model, plan, names, rounders, needs_outputs)

    def _pass(
        self,
        model: nn.Module,
        plan: PruningPlan,
        names: list[str],
        rounders: Mapping[str, Rounder],
        needs_outputs: bool,
    ) -> list[Tensor]:
        unmet = {name: list(self._targets[name]) for name in names}
        earlier: dict[str, _Regression] = {}

        def fit(capture: LayerCapture) -> None:
            name = capture.layer.name
            if name not in unmet:
                return
            target = unmet[name].pop(0)
            if not unmet[name]:
                del unmet[name]
            if grid_of(capture.input, capture.channel_axis) == target.grid:
                regression, rounder = _regression(capture, target, plan), rounders.get(name)
                if name in earlier:
                    regression = _Regression(*map(torch.cat, zip(earlier.pop(name), regression, strict=True)))
                if name in unmet:  # It will be fitted again at its next call, and is rounded at its last.
                    earlier[name], rounder = regression, None
                if len(regression.patches):
                    _fit(Affine(model, capture.layer), regression, self._prior(capture.layer), rounder)
            if not unmet and not needs_outputs:
                raise StopCapture

        return capture_layers(model, self._structure, names, self._inputs, fit, changes_layers=True)

    def _prior(self, layer: Layer) -> float:
        examples = _PRIOR_SEQUENCES if layer.over_sequence else _PRIOR_EXAMPLES
        return 0.001 + examples * max(1 / self._examples - 1 / _LARGE_SAMPLE, 0)

    def _refit_norm(self, plan: PruningPlan, name: str, norm: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """Refits a narrowed layer norm.

        With fewer channels a layer norm divides by another deviation, which its scale and shift can mostly undo.
        """
        (target,), axis = self._targets[name], self._structure.layer_norms[name]
        if grid_of(output, axis) != target.grid:
            return output
        wanted = target.rows[:, list(plan.kept[f"{name}.weight"][0])]
        rows, wanted = finite_rows(rows_at(output, axis, target.positions), wanted)
        before = {key: value.clone() for key, value in norm.state_dict().items()}
        has_shift = isinstance(getattr(norm, "bias", None), Tensor) and norm.bias.shape == norm.weight.shape
        centre, mean = (rows.mean(0), wanted.mean(0)) if has_shift else (0.0, 0.0)
        scale = ((wanted - mean).square().sum(0) + 1e-12).sqrt() / ((rows - centre).square().sum(0) + 1e-12).sqrt()
        norm.weight.view(-1).mul_(scale)
        if has_shift:
            norm.bias.view(-1).sub_(centre).mul_(scale).add_(mean)
        refitted = norm.forward(*args, **kwargs)
        (found,) = finite_rows(rows_at(refitted, axis, target.positions))
        predicted = (rows - centre) * scale + mean
        if found.shape == predicted.shape and (found - predicted).norm() <= 1e-3 * predicted.norm():
            return refitted
        # The module does more than scale by its weight: Gemma's adds one to it.
        norm.load_state_dict(before)
        return output


@contextmanager
def _hooked(model: nn.Module, modules: Collection[str], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name in modules:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def _regression(capture: LayerCapture, target: _Target, plan: PruningPlan) -> _Regression:
    layer = capture.layer
    kept = plan.kept.get(f"{layer.name}.weight", {})
    output_axis, input_axis = (1, 0) if layer.transposed else (0, 1)
    inputs = len(kept[input_axis]) if input_axis in kept else layer.inputs
    count = _ROWS_FOR_EACH_UNKNOWN * layer.weights(inputs, 1) + _FEWEST_ROWS
    positions, wanted = tuple(indices[:count] for indices in target.positions), target.rows[:count]
    if output_axis in kept:
        wanted = wanted[:, list(kept[output_axis])]
    weights = torch.ones(len(wanted), 1)
    if capture.shortcut is not None:
        if layer.over_sequence:
            # A few of a transformer's tokens are huge, but its layer norms make each token's error relative.
            lengths = wanted.norm(dim=1, keepdim=True).clamp_min(1e-12)
            weights = (lengths.nanmedian() / lengths).clamp_max(1)
        wanted = wanted - rows_at(capture.shortcut, capture.channel_axis, positions)
    return _Regression(*finite_rows(capture.patches(positions), wanted, weights))


def _fit(affine: Affine, regression: _Regression, prior: float, rounder: Rounder | None) -> None:
    """Ridge regression of the change in a layer's weights. `prior` is what the old ones count, beside the sample."""
    patches, wanted, weights = regression
    rows, unknowns = patches.shape
    shares = weights[:, 0].square() / weights.square().sum()
    if not affine.has_offset:
        shares = torch.zeros_like(shares)
    centre, mean = shares @ patches, shares @ wanted
    patches = patches - centre
    matrix = affine.matrix()
    error = (wanted - mean - patches @ matrix.T) * weights
    scaled = patches * weights
    scales = input_scales(matrix, scaled.square().mean(0), affine.weight.shape[1])
    scaled *= scales
    ridge = damping_of(scaled.square().sum() / unknowns, rows, unknowns, prior)
    if rows >= unknowns:
        change = _solve(scaled.T @ scaled, ridge, scaled.T @ error)
    else:
        change = scaled.T @ _solve(scaled @ scaled.T, ridge, error)
    matrix = matrix + change.T * scales
    gains = affine.gains_for(matrix)
    if rounder:
        weight = (matrix / gains[:, None]).reshape(affine.weight.shape)
        matrix = rounder(weight, gains, patches).flatten(1) * gains[:, None]
    # The offset comes last, so that it also corrects the bias that rounding leaves (Nagel et al., 2019).
    affine.assign(matrix, gains, mean, centre, patches)


def _solve(gram: Tensor, ridge: Tensor, right: Tensor) -> Tensor:
    gram.diagonal().add_(ridge)
    return torch.cholesky_solve(right, torch.linalg.cholesky(gram))
