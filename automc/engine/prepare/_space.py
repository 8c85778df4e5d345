"""What the config lets a search choose for this model, or what `apply` was asked for, and whether that makes sense."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from automc.config import Config
from automc.core import (
    FLOAT16,
    FLOAT_BITS,
    INT8,
    SPACE_VERSION,
    ApplyRequest,
    Choice,
    Cost,
    InputError,
    Origin,
    Policy,
    Scheme,
    Structure,
    Trial,
)
from automc.engine.prepare._inputs import Inputs
from automc.engine.trial._workload import scheme_of
from automc.graph import analyse, find_layers_only
from automc.models import adapter_of
from automc.policies import is_plain_convolution
from automc.policies.methods import MethodContext, build_space, check_settings
from automc.policies.quantization import FEWEST_TABLE_BITS, TABLE_BITS, packable_tables
from automc.runtimes import OnnxGraph, quantizable_layers, runtime_of
from automc.search_spaces import CompressionSpace, excluded_layers, requested_policy
from automc.store import Cache


def find_structure(
    inputs: Inputs, key: Sequence[str], request: ApplyRequest | None, out_of_time: Callable[[], bool]
) -> Structure:
    """The model's structure, without its groups and blocks where only plain int8 is asked for."""
    model, example = inputs.original.model, inputs.original.inputs(2)
    if request and _asks_only_for_int8(request, inputs.config):
        return find_layers_only(model, example)
    return Cache().fetch(Structure, key, lambda: analyse(model, example, out_of_time), lambda found: found.complete)


def other_weights(graph: OnnxGraph, structure: Structure) -> dict[str, int]:
    """The number of weights in each module that can be int8 and is no layer of the structure."""
    return {name: layer.weights for name, layer in quantizable_layers(graph).items() if name not in structure.layers}


def find_space(
    inputs: Inputs, structure: Structure, others: dict[str, int], costs: Collection[Cost], version: int = SPACE_VERSION
) -> CompressionSpace:
    """The compression space for this model and runtime. `costs` are those that the goal depends on."""
    config, allowed = inputs.config, inputs.config.space
    if allowed is None:
        return CompressionSpace(structure, ())
    scheme = scheme_of(config)
    # Where the pattern is searched, a layer may only take the sparsities that every pattern allows.
    if "2:4" in method_options(config, "sparsity"):
        scheme = replace(scheme, sparsity="2:4")
    if allowed.bits != "auto" and FLOAT16 in allowed.bits:
        _check_float16(config)
    runtime = runtime_of(config.target)
    if not runtime.packs_weights:
        if allowed.sparsity == "auto":
            allowed = allowed.model_copy(update={"sparsity": False})
        if allowed.bits == "auto" and "size_bytes" in costs:
            bits = (INT8, FLOAT16, FLOAT_BITS) if runtime.has_float16 else (INT8, FLOAT_BITS)
            allowed = allowed.model_copy(update={"bits": bits})
    excluded = excluded_layers([*structure.layers, *others], allowed.exclude)
    model, example = inputs.original.model, inputs.original.inputs(2)
    context = MethodContext(
        config, allowed, scheme, costs, structure, excluded, model, example, task=inputs.task, other_weights=others
    )
    free_axes = bool(inputs.data.free_axes) or any(adapter_of(model).dynamic_axes(example).values())
    space = build_space(replace(context, sample=inputs.original.inputs, free_axes=free_axes, space_version=version))
    return replace(space, other_weights={name: count for name, count in others.items() if name not in excluded})


def searched_space(
    inputs: Inputs,
    structure: Structure,
    others: dict[str, int],
    costs: Collection[Cost],
    logged: Sequence[Trial],
    version: int,
) -> CompressionSpace:
    """The space, if a search of it makes sense. A resumed search keeps the choices that its trials had."""
    # Plain int8 alone binds nothing: with more time, more of the structure may be found.
    points = (trial.point for trial in logged if trial.point and trial.origin != Origin.INT8)
    config, had = inputs.config, next(points, None)
    if had is None:
        space = find_space(inputs, structure, others, costs, version)
    else:
        # A block's choice is named after a group inside it, so a newly found group would rename it.
        groups = {name: group for name, group in structure.groups.items() if f"{name}.channels" in had}
        space = find_space(inputs, replace(structure, groups=groups), others, costs, version)
        space = replace(space, choices=tuple(choice for choice in space.choices if choice.name in had))
    if config.space and not space.choices and not config.hyperparameters():
        raise InputError(
            f"Nothing that `space` allows can help this goal on this model.{_first_reason(space.structure)}"
        )
    _check_storage(config, space.scheme, space.policy({choice.name: choice.options[0] for choice in space.formats}))
    return space


def applied_policy(config: Config, request: ApplyRequest, structure: Structure, others: Collection[str]) -> Policy:
    assert config.space
    check_settings(request.policy.settings)
    policy = requested_policy(request, structure, others, config.space, scheme_of(config))
    if policy.float16:
        _check_float16(config)
    _check_storage(config, scheme_of(config), policy)
    return policy


def check_factors(policy: Policy, model: nn.Module) -> None:
    for name in policy.ranks:
        if not is_plain_convolution(model.get_submodule(name)):
            raise InputError(f"The policy for {name} is wrong: only an nn.Conv2d that pads with zeros can have a rank")


def with_table_bits(policy: Policy, bits: int | None, model: nn.Module) -> Policy:
    """The policy, with the setting that `--bits` implies for the model's embedding tables."""
    if bits is None:
        return policy
    settings = {key: value for key, value in policy.settings.items() if key != TABLE_BITS}
    if bits <= FEWEST_TABLE_BITS and packable_tables(model, policy.other_int8):
        settings[TABLE_BITS] = FEWEST_TABLE_BITS
    return replace(policy, settings=settings)


def prunes(policy: Policy, structure: Structure) -> bool:
    narrows = any(layer.channels < structure.layers[name].outputs for name, layer in policy.layers.items())
    return narrows or bool(policy.removed_blocks)


def why_unchanged(request: ApplyRequest, policy: Policy, structure: Structure) -> str | None:
    """Why a policy compresses nothing, if compression was asked for."""
    asked = request.prune or request.sparsity or request.bits not in (None, FLOAT_BITS)
    stored = any(layer.bits != FLOAT_BITS or layer.sparsity for layer in policy.layers.values())
    if not asked or stored or policy.int8 or policy.settings or policy.ranks or prunes(policy, structure):
        return None
    return f"Nothing was compressed: no part of this model can take what was asked for.{_first_reason(structure)}"


def method_options(config: Config, method: str) -> tuple[Any, ...]:
    """The values that a key under `methods` may take."""
    searched = config.searched(f"methods.{method}")
    if isinstance(searched, Choice):
        return searched.options
    return (getattr(config.methods, method),)


def _asks_only_for_int8(request: ApplyRequest, config: Config) -> bool:
    others = request.prune or request.sparsity or request.policy != Policy(overrides=request.policy.overrides)
    return request.bits == INT8 and not others and config.train.epochs == 0 and config.methods.granularity == "channel"


def _first_reason(structure: Structure) -> str:
    return next((f" {name} stays whole: {reason}." for name, reason in structure.left_whole.items()), "")


def _check_float16(config: Config) -> None:
    if not runtime_of(config.target).has_float16:
        raise InputError(f"16 bits need float16 kernels: target.runtime cuda or tensorrt, not {config.target.runtime}")


def _check_storage(config: Config, scheme: Scheme, leanest: Policy) -> None:
    schemes = [replace(scheme, granularity=each) for each in method_options(config, "granularity")]
    if not runtime_of(config.target).packs_weights and any(each.coded(leanest) for each in schemes):
        raise InputError(
            "LiteRT, OpenVINO, CUDA, TensorRT, XNNPACK and opsets under 18 take only float and int8 by channel: "
            "no fewer bits, and no sparsity"
        )
