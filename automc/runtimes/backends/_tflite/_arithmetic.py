"""Operators that work on each value, or join tensors."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from automc.runtimes.backends._tflite._graph import Graph, Grid, Value
from automc.runtimes.backends._tflite._step import Step, Translate, unsupported

_BINARY = {"Add": "ADD", "Sub": "SUB", "Mul": "MUL", "Div": "DIV", "Max": "MAXIMUM", "Min": "MINIMUM", "Pow": "POW"}
_OPTIONS = {"ADD": schema.AddOptionsT, "SUB": schema.SubOptionsT, "MUL": schema.MulOptionsT, "DIV": schema.DivOptionsT}
_UNARY = {name: name.upper() for name in ("Abs", "Exp", "Log", "Neg", "Relu", "Sqrt", "Tanh")} | {
    "HardSwish": "HARD_SWISH"
}
# The only one that LiteRT's int8 sigmoid writes.
_PROBABILITIES = Grid(1 / 256, -128)


def combined(graph: Graph, operator: str, *operands: Any, grid: Grid | None = None) -> Value:
    """An elementwise operator on two tensors or constants, broadcast. It is float unless it is given a grid."""
    values = _alike(graph, [each if isinstance(each, Value) else np.asarray(each) for each in operands])
    values = values if grid else [graph.floats(each) for each in values]
    shape = np.broadcast_shapes(*(each.shape for each in values))
    options = _OPTIONS[operator]() if operator in _OPTIONS else None
    return graph.add(operator, values, values[0], options, shape=shape, grid=grid)


def _alike(graph: Graph, operands: list[Any]) -> list[Value]:
    channels_last = any(isinstance(each, Value) and each.channels_last for each in operands)
    return [graph.operand(each, channels_last and max(len(each.shape) for each in operands) == 4) for each in operands]


def _joint_grid(step: Step) -> Grid | None:
    return step.int8_grid if all(isinstance(each, Value) for each in step.operands) else None


def _binary(graph: Graph, step: Step) -> Value:
    if len(step.operands) != 2:
        raise unsupported(step.operator, "of other than two tensors")
    grid = _joint_grid(step) if step.operator in ("Add", "Mul") else None
    return combined(graph, _BINARY[step.operator], *step.operands, grid=grid)


def _concat(graph: Graph, step: Step) -> Value:
    parts = [graph.on_grid(each, _joint_grid(step)) for each in _alike(graph, step.operands)]
    options = schema.ConcatenationOptionsT(parts[0].axis(step.settings["axis"]))
    return graph.add("CONCATENATION", parts, parts[0], options, shape=step.shape)


def _in_float(graph: Graph, operator: str, value: Value, options: Any = None) -> Value:
    rectified = operator in ("RELU", "RELU6")
    return graph.add(operator, [graph.floats(value)], value, options, grid=None, rectified=rectified)


def _clip(graph: Graph, step: Step) -> Value:
    value, low, high = step.source, step.constant(1, "min"), step.constant(2, "max")
    if low == 0 and high == 6:
        return _in_float(graph, "RELU6", value)
    for operator, bound in (("MAXIMUM", low), ("MINIMUM", high)):
        value = value if bound is None else combined(graph, operator, value, bound)
    return value


def _sigmoid(graph: Graph, step: Step) -> Value:
    if step.int8_grid:
        return graph.add("LOGISTIC", [step.source], step.source, grid=_PROBABILITIES)
    return _in_float(graph, "LOGISTIC", step.source)


def _hard_sigmoid(graph: Graph, step: Step) -> Value:
    slope, shift = 6 * step.settings.get("alpha", 0.2), 6 * step.settings.get("beta", 0.5)
    value = step.source if np.isclose(slope, 1) else combined(graph, "MUL", step.source, slope)
    return combined(graph, "MUL", _in_float(graph, "RELU6", combined(graph, "ADD", value, shift)), 1 / 6)


def _leaky_relu(graph: Graph, step: Step) -> Value:
    source = step.source if step.int8_grid else graph.floats(step.source)
    options = schema.LeakyReluOptionsT(step.settings.get("alpha", 0.01))
    return graph.add("LEAKY_RELU", [source], source, options, grid=step.int8_grid)


def _prelu(graph: Graph, step: Step) -> Value:
    below = combined(graph, "MUL", combined(graph, "MINIMUM", step.source, 0), step.operands[1])
    return combined(graph, "ADD", _in_float(graph, "RELU", step.source), below)


def _elu(graph: Graph, step: Step) -> Value:
    if step.settings.get("alpha", 1) != 1:
        raise unsupported(step.operator, "with an alpha other than 1")
    return _in_float(graph, "ELU", step.source)


def _gelu(graph: Graph, step: Step) -> Value:
    return _in_float(graph, "GELU", step.source, schema.GeluOptionsT(step.settings.get("approximate") == b"tanh"))


def _unary(graph: Graph, step: Step) -> Value:
    return _in_float(graph, _UNARY[step.operator], step.source)


ARITHMETIC: dict[str, Translate] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_UNARY, _unary),
    "Clip": _clip,
    "Concat": _concat,
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": _leaky_relu,
    "PRelu": _prelu,
    "Sigmoid": _sigmoid,
}
