"""`automc inspect`: each layer's cost, and what a search could do to it."""

from automc.config import Config
from automc.core import FLOAT_BITS, Inspection, Kernel, LayerFacts
from automc.engine._phases import reaching_the_target
from automc.engine.prepare._baseline import measure_baseline
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._space import find_menu
from automc.runtimes import LatencyTimer
from automc.search_spaces import DENSE, CompressionSpace, excluded_layers

_NOT_PRETRAINED = "The score is from before `pretrain`, which inspect does not run, so it may be near chance."


def inspect(config: Config) -> Inspection:
    with reaching_the_target(config, uses_cluster=config.target.resource is not None) as timer:
        return _inspect(config, timer)


def _inspect(config: Config, timer: LatencyTimer) -> Inspection:
    inputs = load_inputs(config)
    measured = measure_baseline(inputs, timer)
    menu = find_menu(inputs, measured)
    structure = menu.structure
    kernels = {
        (name, int8): Kernel.of(layer, layer.inputs, layer.outputs, int8)
        for name, layer in structure.layers.items()
        for int8 in (False, True)
    }
    distinct = list(dict.fromkeys(kernels.values()))
    times = dict(zip(distinct, timer.kernels(distinct), strict=True))
    options = {(knob.layer, knob.kind): knob.options for knob in menu.knobs if knob.kind != "width"}
    widths = {knob.group: knob.options for knob in menu.knobs if knob.group}
    blocks = {layer: knob.block for knob in menu.knobs if knob.block for layer in structure.blocks[knob.block].layers}

    def facts(name: str) -> LayerFacts:
        layer = structure.layers[name]
        group = next((structure.groups[each] for each in widths if name in structure.groups[each].producers), None)
        bits = options.get((name, "bits"), (FLOAT_BITS,))
        narrow = options.get((name, "activation_bits"), (menu.activation_bits,)) if bits[0] != FLOAT_BITS else ()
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
            activation_bits=tuple(sorted({*narrow, *(each for each in bits if each == FLOAT_BITS)})),
            sparsities=tuple((DENSE - each) / DENSE for each in reversed(options.get((name, "density"), (DENSE,)))),
            left_whole=None if group else _why_whole(name, config, menu),
        )

    layers = tuple(map(facts, structure.layers))
    warnings = measured.warnings + ((_NOT_PRETRAINED,) if config.pretrain else ())
    return Inspection(inputs.task.metric, measured.hardware, measured.goal.baseline, layers, menu.left_out, warnings)


def _why_whole(name: str, config: Config, menu: CompressionSpace) -> str:
    if config.space is None:
        return "`space` is none"
    if not config.space.channels:
        return "space.channels is false"
    excluded = excluded_layers(menu.structure, config.space.exclude)
    if name in excluded:
        return "space.exclude names it"
    for group in menu.structure.groups.values():
        if name in group.producers:
            partner = min(excluded.intersection(group.producers), default=None)
            return (
                f"it shares its channels with {partner}, which is excluded" if partner else "it is too narrow to gain"
            )
    return menu.structure.left_whole.get(name, "it shares its channels with a layer that must stay whole")
