"""Applies a policy to one model, without training: cuts, refits and rounds it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from automc.core import Policy, PruningPlan, Scheme, Structure
from automc.graph import apply_plan
from automc.models import forward
from automc.policies.importance import Ranking
from automc.policies.pruning import Affine, Reconstructor, tappable
from automc.policies.quantization import Quantizer, attach, new_quantizers, round_weights

# This much of a layer's sparsity costs next to nothing at once, and the gradual schedule starts from there.
_SPARSITY_BEFORE_TRAINING = 2 / 3


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    surgery: PruningPlan
    outputs: Any
    """On the pruner's sample."""


class Pruner:
    def __init__(self, model: nn.Module, structure: Structure, sample: Any, scheme: Scheme) -> None:
        self._model, self._structure, self._sample, self._scheme = model, structure, sample, scheme
        self._repairer = Reconstructor(model, structure, sample)
        self.outputs = self._repairer.outputs
        """The unpruned model's, on the sample."""

    def apply(
        self, policy: Policy, rankings: Mapping[str, Ranking], local: bool = False, will_train: bool = False
    ) -> Pruned:
        """A new model. With `local`, only the layers next to a change are refitted, which is quicker."""
        structure = self._structure
        blocks = tuple(name for name in policy.removed_blocks if name in structure.blocks)
        removed = {
            name: np.array(rankings[name].order[: group.width - width])
            for name, group in structure.groups.items()
            if name in policy.layers and (width := policy.layers[name].channels // group.unit) < group.width
        }
        surgery = structure.surgery(removed, blocks)
        model = apply_plan(self._model, surgery)
        rounding = _Rounding(model, new_quantizers(model, policy, self._scheme), will_train)
        for name in rounding.quantizers.keys() - set(tappable(structure)):
            affine = Affine(model, structure.layers[name])
            affine.weight.copy_(rounding.round(name, affine.weight, affine.gains()))

        names = list(structure.layers)
        touched = {layer for name in removed for layer in structure.groups[name].readers} | rounding.quantizers.keys()
        for name in blocks:
            after = names.index(structure.blocks[name].layers[-1]) + 1
            touched.update(names[after : after + len(structure.blocks[name].layers)])
        if touched and not local:
            touched.update(names[min(map(names.index, touched)) :])
        touched -= {layer for name in blocks for layer in structure.blocks[name].layers}
        kept_outputs = {name: axes[0] for name in names if 0 in (axes := surgery.kept.get(f"{name}.weight", {}))}
        rounders = {name: partial(rounding.round, name) for name in rounding.quantizers}
        outputs = self._repairer.refit(model, touched, kept_outputs, rounders)
        return Pruned(model, surgery, rounding.finish(self._sample) or outputs)


class _Rounding:
    """While the layers are refitted they hold rounded weights, so that each makes up for those before it."""

    def __init__(self, model: nn.Module, quantizers: dict[str, Quantizer], will_train: bool) -> None:
        self._model, self.quantizers = model, quantizers
        self._share = _SPARSITY_BEFORE_TRAINING if will_train else 1.0
        self._unrounded: dict[str, Tensor] = {}

    @torch.no_grad()
    def round(self, name: str, weight: Tensor, gains: Tensor, patches: Tensor | None = None) -> Tensor:
        quantizer = self.quantizers[name]
        self._unrounded[name] = round_weights(quantizer, self._share * quantizer.layer.sparsity, weight, gains, patches)
        return quantizer(self._unrounded[name])

    @torch.no_grad()
    def finish(self, sample: Any) -> list[Tensor] | None:
        """Hands the rounding over to the quantizers. Returns the outputs, if rounding any input has changed them."""
        for name in self.quantizers:
            weight = self._model.get_parameter(f"{name}.weight")
            if name not in self._unrounded:  # The refit never saw this layer run.
                self.round(name, weight, torch.ones(len(weight)))
            weight.copy_(self._unrounded[name])
        attach(self._model, self.quantizers)
        narrow = [name for name, quantizer in self.quantizers.items() if quantizer.rounds_input]
        with ExitStack() as hooks:
            for name in narrow:
                hooks.enter_context(self._model.get_submodule(name).register_forward_pre_hook(_fit_input))
            return forward(self._model, sample) if narrow else None


def _fit_input(layer: Any, args: tuple[Tensor, ...]) -> None:
    layer.quantizer.fit_input(args[0])
