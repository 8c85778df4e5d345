"""The registry of compression methods, and the steps that go through all of them."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from automc.core import Artifact, InputError
from automc.policies import restore
from automc.policies.methods._channel_pruning import ChannelPruning
from automc.policies.methods._input_size import InputSize
from automc.policies.methods._low_rank import LowRank
from automc.policies.methods._method import CompressionMethod, Measured, MethodContext, Probe
from automc.policies.methods._other_weights import OtherWeights
from automc.policies.methods._quantization import Quantization
from automc.policies.methods._resolution import Resolution
from automc.policies.methods._sensitivity import Sensitivities, SensitivityMeter
from automc.policies.methods._sparsity import Sparsity
from automc.policies.methods._table_bits import TableBits
from automc.search_spaces import CompressionChoice, CompressionSpace, FormatChoice, WidthChoice
from automc.trainers import Hook

METHODS: dict[str, CompressionMethod[Any]] = {
    "input size": InputSize(),
    "resolution": Resolution(),
    "channel pruning": ChannelPruning(),
    "quantization": Quantization(),
    "low rank": LowRank(),
    "other weights": OtherWeights(),
    "table bits": TableBits(),
    "sparsity": Sparsity(),
}


def build_space(context: MethodContext) -> CompressionSpace:
    """The choices that concern the whole model come first, and then each layer's, in the order of the layers."""
    places = {name: at for at, name in enumerate(context.structure.layers)}

    def place(choice: CompressionChoice) -> int:
        return places[choice.layer] if isinstance(choice, WidthChoice | FormatChoice) else -1

    choices = [replace(choice, method=name) for name, method in METHODS.items() for choice in method.choices(context)]
    return CompressionSpace(context.structure, tuple(sorted(choices, key=place)), context.scheme, context.left_out)


def probes_of(space: CompressionSpace) -> list[Probe]:
    """Every method's, in the order in which they should be made."""
    choices = _by_method(space)
    probes = [probe for name, method in METHODS.items() for probe in method.probes(choices[name])]
    return sorted(probes, key=lambda probe: probe.stage)


@torch.no_grad()
def measure_probe(meter: SensitivityMeter, probe: Probe) -> float:
    return METHODS[probe.choice.method].measure(probe.choice, probe.option, meter)


@torch.no_grad()
def infer_sensitivities(meter: SensitivityMeter, measured: Measured) -> Sensitivities:
    """Every option's sensitivity, from the probes that were made."""
    choices = _by_method(meter.space)
    found: dict[str, Mapping[int, float]] = {}
    for name, method in METHODS.items():
        found |= method.sensitivities(choices[name], measured, meter)
    complete = all((probe.choice.name, probe.option) in measured for probe in probes_of(meter.space))
    return Sensitivities({each.name: dict(found[each.name]) for each in meter.space.choices}, complete)


def _by_method(space: CompressionSpace) -> dict[str, list[CompressionChoice]]:
    return {name: [choice for choice in space.choices if choice.method == name] for name in METHODS}


def check_settings(settings: Mapping[str, int]) -> None:
    known = [key for method in METHODS.values() for key in method.settings]
    if unknown := settings.keys() - known:
        raise InputError(f"The policy has the setting {min(unknown)!r}, which is none of: {', '.join(known)}")


def with_settings(model: nn.Module, settings: Mapping[str, int], sample: Any = None) -> nn.Module:
    """A new model with a policy's settings applied; or `model` itself, if there are none."""
    if not settings:
        return model
    check_settings(settings)
    model = deepcopy(model)
    for method in METHODS.values():
        if not settings.keys().isdisjoint(method.settings):
            with torch.no_grad():
                method.apply(model, settings, sample)
    return model


def caveats(settings: Mapping[str, int]) -> list[str]:
    return [caveat for method in METHODS.values() if (caveat := method.caveat(settings))]


def replay(original: nn.Module, artifact: Artifact) -> nn.Module:
    """A new model, as it was when it was saved. `original` gives the architecture."""
    return restore(with_settings(original, artifact.policy.settings), artifact)


def hooks_for_training(model: nn.Module) -> tuple[Hook, ...]:
    return tuple(hook for method in METHODS.values() for hook in method.training_hooks(model))
