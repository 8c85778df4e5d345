"""The untouched model's other files: one in int8 to time trials against, and the teacher."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from onnx import ModelProto

from automc.core import InputError, first_line
from automc.data import spread_rows
from automc.engine.prepare._inputs import Inputs
from automc.engine.trial._workload import Baseline
from automc.runtimes import Session, calibrate, export_float, quantize, serialise

_FAITHFUL_DIVERGENCE, _EXAMPLES = 0.015, 64


def in_int8(graph: ModelProto, layers: Collection[str], sample: Any) -> bytes:
    try:
        file = serialise(quantize(graph, layers, calibrate(graph, layers, sample, torch.get_num_threads())))
        Session(file).predict(sample)
    except Exception as error:  # The runtime has many kinds of its own.
        cause = first_line(error)
        raise InputError(f"The model cannot run in int8; set space.bits=[32], or space.exclude. {cause}") from error
    return file


def teacher_file(inputs: Inputs, baseline: Baseline, features: Iterable[str], int8: Collection[str]) -> bytes:
    """With the layers in `int8` quantized, if it then still answers as the original does."""
    subject, features = inputs.subject, tuple(features)
    graph = export_float(subject.model, subject.inputs(inputs.config.target.batch_size), baseline.form, features)
    if int8:
        file, rows = in_int8(graph, int8, subject.inputs(32)), spread_rows(subject.validation, _EXAMPLES)
        outputs, original = (
            subject.validation.answered_by(Session(each, torch.get_num_threads()).predict, rows)[
                : -len(features) or None
            ]
            for each in (file, serialise(graph))
        )
        if inputs.task.divergence(outputs, original) < _FAITHFUL_DIVERGENCE:
            return file
    return serialise(graph)
