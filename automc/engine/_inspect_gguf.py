"""`automc inspect` for a language model."""

from automc.config import Config
from automc.core import F16, GGML_TYPES, INT8, Inspection, LayerFacts, block_name, block_of
from automc.engine.prepare.language._baseline import measure_language_baseline, original_decoder
from automc.engine.prepare.language._inputs import load_language_inputs
from automc.engine.prepare.language._resources import require_room
from automc.engine.prepare.language._type_latency import measure_rates
from automc.runtimes import LatencyTimer

_TIMING_SECONDS = 2.0
_INT8 = "Q8_0"


def inspect_language_model(config: Config, timer: LatencyTimer) -> Inspection:
    inputs = load_language_inputs(config)
    decoder, space, layout = original_decoder(inputs), inputs.space, inputs.space.layout
    require_room(config.fixed({"train.epochs": 0}), decoder, inputs.text.train.shape[1], searches=False)
    baseline = measure_language_baseline(inputs, decoder, timer)
    timed = {name: (F16,) if name in space.left_float else (_INT8, F16) for name in space.options}
    rates = measure_rates(inputs.format, timed, timer, _TIMING_SECONDS)

    def facts(name: str) -> LayerFacts:
        (rows, columns), block = layout.matrices[name], block_of(name)
        return LayerFacts(
            name=name,
            inputs=columns,
            outputs=rows,
            macs=layout.macs_of(name),
            params=rows * columns,
            latency_ms=layout.macs_of(name) * rates[F16],
            int8_latency_ms=layout.macs_of(name) * rates[timed[name][0]],
            group=None,
            widths=(),
            block=block_name(block) if block is not None and block in space.removable else None,
            bits=tuple(sorted({GGML_TYPES[each].bits for each in space.options[name]})),
            activation_bits=(INT8,),
            sparsities=(0.0,),
            left_whole="llama.cpp gives every block the same widths",
            types=space.options[name],
        )

    return Inspection(
        metric=baseline.workload.task.metric,
        hardware=baseline.workload.baseline.hardware,
        baseline=baseline.goal.baseline,
        layers=tuple(map(facts, layout.matrices)),
        left_out={},
        warnings=inputs.warnings,
        left_float=space.left_float,
    )
