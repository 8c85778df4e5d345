"""The untouched model's other files: plain int8, and the teacher."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from onnx import ModelProto

from automc.core import InputError, ModelFile, first_line
from automc.data import spread_rows
from automc.engine.prepare._inputs import Inputs
from automc.engine.trial._workload import Baseline
from automc.runtimes import Ranges, Session, calibrate, export_float, quantize, serialise

_FAITHFUL_DIVERGENCE, _EXAMPLES = 0.015, 64


def plain_int8(graph: ModelProto, layers: Collection[str], sample: Any) -> tuple[ModelFile, Ranges]:
    """The file with `layers` in int8, and the ranges that were calibrated on `sample`."""
    try:
        ranges = calibrate(graph, layers, sample, torch.get_num_threads())
        file = ModelFile(serialise(quantize(graph, layers, ranges)))
        Session(file).predict(sample)
    except Exception as error:  # The runtime has many kinds of its own.
        cause = first_line(error)
        raise InputError(f"The model cannot run in int8; set space.bits=[32], or space.exclude. {cause}") from error
    return file, ranges


def teacher_file(inputs: Inputs, baseline: Baseline, features: Iterable[str], int8: Collection[str]) -> ModelFile:
    """With the layers in `int8` quantized, if it then still answers as the original does."""
    original, features = inputs.original, tuple(features)
    graph = export_float(original.model, original.inputs(inputs.config.target.batch_size), baseline.spec, features)
    in_float = ModelFile(serialise(graph))
    if not int8:
        return in_float
    in_int8, _ = plain_int8(graph, int8, original.inputs(32))
    rows, answers = spread_rows(original.validation, _EXAMPLES), []
    for file in (in_int8, in_float):
        outputs = original.validation.answered_by(Session(file, torch.get_num_threads()).predict, rows)
        answers.append(outputs[: len(outputs) - len(features)])
    return in_int8 if inputs.task.divergence(answers[0], answers[1]) < _FAITHFUL_DIVERGENCE else in_float
