"""Applies the rewrites to a model and checks them, or replays those that a manifest records."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import InputError, Normalisation, NormalisationStep, first_line
from automc.models._adapter import are_close
from automc.models._registry import forward
from automc.models.normalising._affine import describe_layer, find_plain_equivalents, has_enough_weights, new_layer
from automc.models.normalising._attention import has_fused_attention, unfuse_attention
from automc.models.normalising._wrappers import (
    fold_parametrizations,
    has_parametrizations,
    has_peft_adapters,
    has_wrappers,
    merge_peft_adapters,
    remove_wrappers,
    replace_modules,
)

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class NormalisedModel:
    """A model after `normalise`, and what was done to it."""

    model: nn.Module
    normalisation: Normalisation
    warnings: tuple[str, ...] = ()


def has_other_precision(model: nn.Module) -> bool:
    """Whether any tensor is in half precision, or every parameter in double."""
    kinds = {tensor.dtype for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()}
    return bool(kinds - {torch.float32, torch.float64}) or {each.dtype for each in model.parameters()} == {
        torch.float64
    }


def to_float32(model: nn.Module) -> nn.Module:
    """Converts in place, with the tensors that modules hold as plain attributes."""
    for module in model.modules():
        held = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        vars(module).update({name: value.detach().float() for name, value in held.items() if value.is_floating_point()})
    return model.float()


_STEPS: dict[NormalisationStep, tuple[Callable[[nn.Module], bool], Callable[[nn.Module], nn.Module]]] = {
    "float32": (has_other_precision, to_float32),
    "wrappers": (has_wrappers, remove_wrappers),
    "peft": (has_peft_adapters, merge_peft_adapters),
    "parametrizations": (has_parametrizations, fold_parametrizations),
    "attention": (has_fused_attention, unfuse_attention),
}
"""For each step, whether a model needs it, and the rewrite."""


def make_callable(model: nn.Module) -> NormalisedModel:
    """The steps that change no value, and that come before the first call: one would compile, or refuse float32."""
    first: tuple[NormalisationStep, ...] = ("float32", "wrappers")
    steps = tuple(step for step in first if _STEPS[step][0](model))
    return NormalisedModel(replay_normalisation(model, Normalisation(steps)), Normalisation(steps))


@torch.no_grad()
def normalise(start: NormalisedModel, example: Any, replace_layers: bool, keep_trainable: bool) -> NormalisedModel:
    """Goes on from `make_callable`, in place. The outputs for `example` stay as they were.

    `replace_layers` allows the rewrites that hold for this very architecture only. With `keep_trainable`, a module that
    would train differently as a plain layer stays.
    """
    model, steps, warnings = start.model, list(start.normalisation.steps), []
    check = _OutputCheck(model, example)
    for step in ("peft", "parametrizations"):
        is_needed, rewrite = _STEPS[step]
        if is_needed(model):
            if cause := check.after(rewrite):
                raise InputError(f"Folding the model's {step} into its weights failed: {cause}. Do it in model.source")
            model = check.model
            steps.append(step)
    if has_fused_attention(model):
        if cause := check.after(unfuse_attention, undo=True):
            warnings.append(f"nn.MultiheadAttention stays as it is, neither pruned nor quantized. Replaced, {cause}.")
        else:
            steps.append("attention")
    layers = find_plain_equivalents(model, example, keep_trainable) if replace_layers else {}
    if layers and (cause := check.after(partial(_install, layers=layers), undo=True)):
        warnings.append(f"`{next(iter(layers))}` and its like stay as they are. As plain layers, {cause}.")
        layers = {}
    described = {name: describe_layer(layer) for name, layer in layers.items()}
    return NormalisedModel(model, Normalisation(tuple(steps), described), tuple(warnings))


def replay_normalisation(model: nn.Module, normalisation: Normalisation) -> nn.Module:
    """Rewrites a model in place, as another of its class was. The weights of replaced layers are not initialised."""
    for step in normalisation.steps:
        model = _STEPS[step][1](model)
    for name, spec in normalisation.layers.items():
        if not has_enough_weights(model.get_submodule(name), spec):
            raise RuntimeError(f"{name} is not a layer of the shape {list(spec.weight_shape)}")
    return _install(model, {name: new_layer(spec).train(model.training) for name, spec in normalisation.layers.items()})


def _install(model: nn.Module, layers: dict[str, nn.Module]) -> nn.Module:
    by_module = {model.get_submodule(name): layer for name, layer in layers.items()}
    replace_modules(model, lambda module: by_module.get(module, module))
    return model


class _OutputCheck:
    """Compares a model's outputs after each rewrite with those from before the first."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self.model, self._example = model, example
        self._wanted: list[Tensor] | None = None

    def after(self, rewrite: Callable[[nn.Module], nn.Module], undo: bool = False) -> str | None:
        """Runs the rewrite, and says what went wrong, if anything. With `undo`, its submodules are then put back."""
        if self._wanted is None:
            self._wanted = self._outputs()
        children = {module: dict(module._modules) for module in self.model.modules()}
        try:
            self.model = rewrite(self.model)
            found = self._outputs()
            if all(are_close(ours, theirs, _TOLERANCE) for ours, theirs in zip(found, self._wanted, strict=True)):
                return None
            cause = "the model's outputs change"
        except Exception as error:  # The user's forward may raise anything.
            cause = f"the model raises {first_line(error)}"
        if undo:
            for module, own in children.items():
                module._modules.update(own)
        return cause

    def _outputs(self) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]), _without_fused_encoders():
            return forward(self.model, self._example)


@contextmanager
def _without_fused_encoders() -> Iterator[None]:
    """Turns off the fast path of torch's transformer encoder.

    At inference it gives zeros at padded positions, unlike in training and in any exported file.
    """
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
