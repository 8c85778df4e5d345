"""Applies a policy to one model, without training: prunes, refits, factorises and rounds it."""

from collections.abc import Collection, Mapping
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
from automc.policies._factoriser import Factoriser
from automc.policies.importance import Ranking
from automc.policies.pruning import Affine, PrefixCache, Reconstructor, refittable
from automc.policies.quantization import Quantizer, attach, new_quantizers, outputs_with_int8, round_weights

# This much of a layer's sparsity costs next to nothing at once, and the gradual schedule starts from there.
_SPARSITY_BEFORE_TRAINING = 2 / 3


@dataclass(frozen=True)
class Pruned:
    """A model to which a policy has been applied, and the plan that gives its architecture."""

    model: nn.Module
    plan: PruningPlan
    outputs: list[Tensor]
    """On the pruner's sample."""


class Pruner:
    """Applies any number of policies to one model, which it never changes. `sample` is the batch that refits see."""

    def __init__(self, model: nn.Module, structure: Structure, sample: Any, scheme: Scheme) -> None:
        self._model, self._structure, self._sample, self._scheme = model, structure, sample, scheme
        self._reconstructor = Reconstructor(model, structure, sample)
        self._caches: dict[int, PrefixCache] = {}
        self.outputs = self._reconstructor.outputs
        """The unpruned model's, on the sample."""

    def apply(
        self,
        policy: Policy,
        rankings: Mapping[str, Ranking],
        will_train: bool = False,
        trained: Mapping[str, Tensor] | None = None,
    ) -> Pruned:
        """A new model, in which every layer from the first change on is refitted.

        `trained` are the vertical factors that the model's layers were trained with.
        """
        plan, layers = self._plan(policy, rankings)
        names = list(self._structure.layers)
        first = next((index for index, name in enumerate(names) if name in layers), len(names))
        layers = set(names[first:]) - self._removed_layers(policy)
        model = apply_plan(self._model, plan)
        return Pruned(model, plan, self._refit(model, policy, plan, layers, will_train, trained=trained))

    @torch.no_grad()
    def probe(self, policy: Policy, rankings: Mapping[str, Ranking], inputs: Any) -> list[Tensor]:
        """The outputs for a batch under a policy, if only the layers next to its changes are refitted.

        Nothing else is copied, and nothing before the first change is run again for a batch that has been seen.
        """
        plan, layers = self._plan(policy, rankings)
        changed = self._changed_modules(plan, layers)
        model = apply_plan(self._model, plan, shared=_unchanged_modules(self._model, changed))
        with self._cache(self._sample).skipping_until(changed):
            outputs = self._refit(model, policy, plan, layers, will_train=False, needs_outputs=inputs is self._sample)
        if inputs is self._sample:
            return outputs
        with self._cache(inputs).skipping_until(changed):
            return forward(model, inputs)

    def probe_int8(self, layer: str, inputs: Any) -> list[Tensor]:
        """The outputs for a batch with one layer in simulated int8."""
        with self._cache(inputs).skipping_until([self._model.get_submodule(layer)]):
            return outputs_with_int8(self._model, layer, inputs)

    def _plan(self, policy: Policy, rankings: Mapping[str, Ranking]) -> tuple[PruningPlan, set[str]]:
        """A policy's plan, and the layers next to its changes."""
        structure = self._structure
        removed = {
            name: np.array(rankings[name].order[: group.width - width])
            for name, group in structure.groups.items()
            if (width := structure.width_in(policy, name)) < group.width
        }
        blocks = [name for name in policy.removed_blocks if name in structure.blocks]
        layers = {layer for name in removed for layer in structure.groups[name].readers}
        layers.update(self._scheme.coded(policy), policy.ranks)
        names = list(structure.layers)
        for block in map(structure.blocks.__getitem__, blocks):
            after = names.index(block.layers[-1]) + 1
            layers.update(names[after : after + len(block.layers)])
        return structure.plan(removed, blocks), layers - self._removed_layers(policy)

    def _removed_layers(self, policy: Policy) -> set[str]:
        blocks = self._structure.blocks
        return {layer for name in policy.removed_blocks if name in blocks for layer in blocks[name].layers}

    def _changed_modules(self, plan: PruningPlan, layers: Collection[str]) -> set[nn.Module]:
        """The original's modules that a plan changes, or a refit of `layers`."""
        names = {*layers, *plan.skipped, *(name.rpartition(".")[0] for name in plan.counts)}
        names.update(norm for name in layers if (norm := self._structure.layers[name].norm))
        # A tensor may belong to several modules.
        tensors = [
            *self._model.named_parameters(remove_duplicate=False),
            *self._model.named_buffers(remove_duplicate=False),
        ]
        narrowed = {id(tensor) for name, tensor in tensors if name in plan.kept}
        names.update(name.rpartition(".")[0] for name, tensor in tensors if id(tensor) in narrowed)
        return set(map(self._model.get_submodule, names))

    def _cache(self, inputs: Any) -> PrefixCache:
        if id(inputs) not in self._caches:
            self._caches[id(inputs)] = PrefixCache(self._model, self._structure.layers, inputs)
        return self._caches[id(inputs)]

    def _refit(
        self,
        model: nn.Module,
        policy: Policy,
        plan: PruningPlan,
        layers: Collection[str],
        will_train: bool,
        needs_outputs: bool = True,
        trained: Mapping[str, Tensor] | None = None,
    ) -> list[Tensor]:
        rounding = _Rounding(model, new_quantizers(model, policy, self._scheme), will_train)
        for name in (rounding.quantizers.keys() & self._structure.layers.keys()) - set(refittable(self._structure)):
            affine = Affine(model, self._structure.layers[name])
            affine.weight.copy_(rounding.round(name, affine.weight, affine.gains()))
        rounders = {name: partial(rounding.round, name) for name in rounding.quantizers}
        coded = self._scheme.coded(policy)
        # New factors would be nearer, but would have to be rounded and trained anew.
        kept = {
            name: vertical[:, list(plan.kept.get(f"{name}.weight", {}).get(1, range(vertical.shape[1])))]
            for name, vertical in (trained or {}).items()
            if name in coded
        }
        factoriser = Factoriser(model, policy.ranks, rounding.round, kept)
        rounders |= {name: partial(factoriser.truncate, name) for name in policy.ranks}
        outputs = self._reconstructor.refit(model, plan, layers, rounders, needs_outputs)
        factoriser.finish()
        return rounding.finish(self._sample) or outputs


def _unchanged_modules(model: nn.Module, changed: Collection[nn.Module]) -> list[nn.Module]:
    """The modules that hold no changed module."""
    return [module for module in model.modules() if not any(each in changed for each in module.modules())]


class _Rounding:
    """The quantizers of a model that is being refitted.

    Meanwhile its layers hold rounded weights, so that each makes up for those before it.
    """

    def __init__(self, model: nn.Module, quantizers: dict[str, Quantizer], will_train: bool) -> None:
        self._model, self.quantizers = model, quantizers
        self._share = _SPARSITY_BEFORE_TRAINING if will_train else 1.0
        self._unrounded: dict[str, Tensor] = {}

    @torch.no_grad()
    def round(self, name: str, weight: Tensor, gains: Tensor, patches: Tensor | None = None) -> Tensor:
        if (quantizer := self.quantizers.get(name)) is None:
            return weight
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
        if not narrow:
            return None
        with ExitStack() as hooks:
            for name in narrow:
                hooks.enter_context(self._model.get_submodule(name).register_forward_pre_hook(_fit_input))
            return forward(self._model, sample)


def _fit_input(layer: Any, args: tuple[Tensor, ...]) -> None:
    layer.quantizer.fit_input(args[0])
