"""`automc inspect`: each layer's cost, and what a search could do to it."""

from collections.abc import Collection

from automc.config import Config
from automc.core import FLOAT_BITS, INT8, LANGUAGE_MODEL, Inspection, Kernel, LayerFacts, OtherLayer
from automc.engine._inspect_gguf import inspect_language_model
from automc.engine.cluster._target import reaching_the_target
from automc.engine.prepare._baseline import measure_baseline
from automc.engine.prepare._cache import model_key
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._space import find_space, find_structure, other_weights
from automc.engine.prepare.language._settings import with_language_defaults
from automc.runtimes import LatencyTimer, left_float, quantizable_layers
from automc.search_spaces import DENSE, CompressionSpace, excluded_layers

_NOT_PRETRAINED = "The score is from before `pretrain`, which inspect does not run, so it may be near chance."


def inspect(config: Config) -> Inspection:
    config = with_language_defaults(config)
    with reaching_the_target(config, uses_cluster=config.target.resource is not None) as timer:
        return inspect_language_model(config, timer) if config.task == LANGUAGE_MODEL else _inspect(config, timer)


def _inspect(config: Config, timer: LatencyTimer) -> Inspection:
    inputs = load_inputs(config)
    measured, graph = measure_baseline(inputs, timer)
    structure = find_structure(inputs, model_key(inputs, measured.baseline), None, lambda: False)
    others = other_weights(graph, structure)
    space = find_space(inputs, structure, others, measured.goal.costs)
    kernels = {
        (name, int8): Kernel.of(layer, layer.inputs, layer.outputs, int8)
        for name, layer in structure.layers.items()
        for int8 in (False, True)
    }
    distinct = list(dict.fromkeys(kernels.values()))
    times = dict(zip(distinct, timer.kernels(distinct), strict=True))
    options = {(choice.layer, choice.kind): choice.options for choice in space.formats}
    activation_bits = {choice.layer: choice.activation_bits for choice in space.formats if choice.kind == "bits"}
    widths = {choice.group: choice.options for choice in space.widths if choice.group}
    blocks = {
        layer: choice.block
        for choice in space.widths
        if choice.block
        for layer in structure.blocks[choice.block].layers
    }

    def facts(name: str) -> LayerFacts:
        layer = structure.layers[name]
        group = next((structure.groups[each] for each in widths if name in structure.groups[each].producers), None)
        bits = options.get((name, "bits"), (FLOAT_BITS,))
        narrow = options.get((name, "activation_bits"), (activation_bits[name],)) if bits[0] <= INT8 else ()
        return LayerFacts(
            name=name,
            inputs=layer.inputs,
            outputs=layer.outputs,
            macs=layer.macs(layer.inputs, layer.outputs),
            params=layer.weights(layer.inputs, layer.outputs),
            latency_ms=times[kernels[name, False]].work * layer.repeats,
            int8_latency_ms=times[kernels[name, True]].work * layer.repeats,
            group=group.name if group else None,
            widths=tuple(width * group.unit for width in widths[group.name] if width) if group else (),
            block=blocks.get(name),
            bits=bits,
            activation_bits=tuple(sorted({*narrow, *(FLOAT_BITS for each in bits if each > INT8)})),
            sparsities=tuple((DENSE - each) / DENSE for each in reversed(options.get((name, "density"), (DENSE,)))),
            left_whole=None if group else _why_whole(name, config, space, others),
            low_rank=(name, "factors") in options,
        )

    layers = tuple(map(facts, structure.layers))
    warnings = measured.warnings + ((_NOT_PRETRAINED,) if config.pretrain else ())
    int8 = space.policy(space.unpruned(int8=True)).int8
    other_layers = tuple(
        OtherLayer(
            name=name,
            kind=layer.kind,
            inputs=layer.inputs,
            outputs=layer.outputs,
            params=layer.weights,
            bits=(INT8, FLOAT_BITS) if name in int8 else (FLOAT_BITS,),
            left_whole=structure.left_whole.get(name, f"automc does not prune such a {layer.kind}"),
        )
        for name, layer in quantizable_layers(graph).items()
        if name in others
    )
    return Inspection(
        metric=inputs.task.metric,
        hardware=measured.baseline.hardware,
        baseline=measured.goal.baseline,
        layers=layers,
        left_out=space.left_out,
        warnings=warnings,
        other_layers=other_layers,
        left_float=left_float(graph, int8, measured.baseline.spec.int8),
    )


def _why_whole(name: str, config: Config, space: CompressionSpace, others: Collection[str]) -> str:
    if config.space is None:
        return "`space` is none"
    if not config.space.channels:
        return "space.channels is false"
    excluded = excluded_layers([*space.structure.layers, *others], config.space.exclude)
    if name in excluded:
        return "space.exclude names it"
    for group in space.structure.groups.values():
        if name in group.producers:
            partner = min(excluded.intersection(group.producers), default=None)
            return (
                f"it shares its channels with {partner}, which is excluded" if partner else "it is too narrow to gain"
            )
    return space.structure.left_whole.get(name, "it shares its channels with a layer that must stay whole")
