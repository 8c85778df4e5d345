"""The untouched model's other files: plain int8, and the teacher."""

from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any

import torch

from automc.core import Calibration, Int8Format, ModelFile
from automc.data import spread_rows
from automc.engine.prepare._inputs import Inputs
from automc.engine.trial._workload import Baseline
from automc.runtimes import OnnxGraph, Session, calibrate, export_float, quantize_graph, serialise, tuned

_FAITHFUL_DIVERGENCE, _EXAMPLES = 0.015, 64


def plain_int8(
    graph: OnnxGraph, layers: Collection[str], sample: Any, int8: Int8Format
) -> tuple[ModelFile, Calibration]:
    """The file with `layers` in int8, and what was calibrated on `sample`."""
    calibration = calibrate(graph, layers, sample, torch.get_num_threads(), int8)
    return ModelFile(serialise(quantize_graph(graph, layers, calibration, int8))), calibration


def teacher_file(inputs: Inputs, baseline: Baseline, features: Iterable[str], int8: Collection[str]) -> ModelFile:
    """The teacher's file, with the layers in `int8` quantized if it then still answers as the original does."""
    original, features = inputs.original, tuple(features)
    graph = export_float(original.model, original.inputs(inputs.config.target.batch_size), baseline.spec, features)
    # The teacher runs on ONNX Runtime, whatever the target.
    form = Int8Format(tuned=True, width_folding=baseline.spec.int8.width_folding)
    in_float = ModelFile(serialise(tuned(graph, form)))
    if not int8:
        return in_float
    in_int8, _ = plain_int8(graph, int8, original.inputs(32), form)
    sessions, divergences = [Session(file, torch.get_num_threads()) for file in (in_int8, in_float)], []
    for _, batch, _ in original.validation.chunks(spread_rows(original.validation, _EXAMPLES)):
        found, wanted = (session.predict(batch) for session in sessions)
        count = len(wanted) - len(features)
        divergences += [float(inputs.task.divergence(found[:count], wanted[:count]))] * len(wanted[0])
    return in_int8 if fmean(divergences) < _FAITHFUL_DIVERGENCE else in_float
