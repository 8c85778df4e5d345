"""Times single layers on the runtime, from its own profile of a one-layer graph."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from automc.core import OPSET, Calibration, Int8Format, Kernel, KernelTime
from automc.runtimes._layers import mark_layer
from automc.runtimes._onnx_graph import OnnxGraph
from automc.runtimes.backends._onnxruntime import open_session, session_options
from automc.runtimes.export._serialise import serialise
from automc.runtimes.quantize._quantize import quantize_graph

_ROUNDS = 4
_MACS_IN_A_TURN = 2e7


def time_kernels(kernels: Sequence[Kernel], batch_size: int, threads: int, width_folding: bool) -> list[KernelTime]:
    int8 = Int8Format(width_folding=width_folding)
    with tempfile.TemporaryDirectory() as folder:
        probes = [_Probe(kernel, batch_size, threads, int8, Path(folder, str(at))) for at, kernel in enumerate(kernels)]
        # In turn, so that a busy moment spoils only a part of each one's runs.
        for probe in probes * _ROUNDS:
            probe.run()
        return [probe.result() for probe in probes]


class _Probe:
    """A profiling session of one layer."""

    def __init__(self, kernel: Kernel, batch_size: int, threads: int, int8: Int8Format, prefix: Path) -> None:
        model, shape = _one_layer(kernel)
        if kernel.int8:
            is_dynamic = kernel.positions and not kernel.kernel
            ranges = {} if is_dynamic else {"input": (0.0, 1.0), "output": (0.0, 1.0)}
            model = quantize_graph(model, ["probe"], Calibration(ranges), int8)
        options = session_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(prefix)
        self._session = open_session(serialise(model), options)
        self._feed = {"input": np.random.default_rng(0).random((batch_size, *shape), np.float32)}
        macs = batch_size * kernel.inputs * kernel.outputs * prod(kernel.kernel + kernel.positions) / kernel.groups
        self._runs = int(np.clip(_MACS_IN_A_TURN / macs, 2, 8))

    def run(self) -> None:
        for _ in range(self._runs):
            self._session.run(None, self._feed)

    def result(self) -> KernelTime:
        durations: dict[tuple[str, str], list[int]] = defaultdict(list)
        for event in json.loads(Path(self._session.end_profiling()).read_bytes()):
            if event["cat"] == "Node":
                durations[event["name"], event["args"]["op_name"]].append(event["dur"])
        nodes = [(operator, np.sort(runs)[: len(runs) // 4].mean() / 1000) for (_, operator), runs in durations.items()]
        # `Shape` does nothing, so its time is the profiler's own.
        overhead = next(time for operator, time in nodes if operator == "Shape")
        operators = [operator for operator, _ in nodes if operator != "Shape"]
        times = [max(float(time - overhead), 0.0005) for operator, time in nodes if operator != "Shape"]
        at = next(at for at, name in enumerate(operators) if any(part in name for part in ("Conv", "Gemm", "MatMul")))
        # A folded layer regroups its pixels between int8 layers too.
        for place, name in enumerate(operators):
            if name == "Reshape" and "Conv" in operators[at]:
                times[at], times[place] = times[at] + times[place], 0.0
        return KernelTime(times[at], sum(times[:at]), sum(times[at + 1 :]))


def _one_layer(kernel: Kernel) -> tuple[OnnxGraph, tuple[int, ...]]:
    if kernel.kernel:
        sides = (size * step for size, step in zip(kernel.positions, kernel.stride, strict=True))
        shape = (kernel.inputs, *sides)
        weight = (kernel.outputs, kernel.inputs // kernel.groups, *kernel.kernel)
        pads = [(size - 1) // 2 for size in kernel.kernel] + [size // 2 for size in kernel.kernel]
        node = helper.make_node(
            "Conv", ["input", "weight"], ["output"], group=kernel.groups, strides=kernel.stride, pads=pads
        )
    else:
        shape, weight = (*kernel.positions, kernel.inputs), (kernel.inputs, kernel.outputs)
        node = helper.make_node("MatMul", ["input", "weight"], ["output"])
    mark_layer(node, "probe")
    slot = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", *shape])
    outputs = [
        helper.make_tensor_value_info("output", TensorProto.FLOAT, None),
        helper.make_tensor_value_info("shape", TensorProto.INT64, None),
    ]
    nodes = [helper.make_node("Shape", ["input"], ["shape"]), node]
    constants = {"weight": np.random.default_rng(0).standard_normal(weight, np.float32)}
    return OnnxGraph(nodes, constants, [slot], outputs, OPSET, types={"input": slot.type}), shape
