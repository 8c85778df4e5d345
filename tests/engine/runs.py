"""Runs the command, and reads what it leaves with none of automc's code."""

import csv
import json
import math
import sys
from dataclasses import replace

import onnxruntime
import torch
from typer.testing import CliRunner

from automc.cli._app import app
from automc.core import ApplyRequest, Policy
from automc.engine.planning import Placement, TrialRequest
from automc.engine.prepare._baseline import measure_baseline
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._pretraining import pretrain
from automc.engine.prepare._space import applied_policy, other_weights
from automc.engine.prepare._training_setup import set_up_training
from automc.engine.trial._runner import Assignment, TrialRunner
from automc.engine.trial._workload import InputFormat, Workload
from automc.graph import analyse
from automc.runtimes import LatencyTimer

AUTOMC = [sys.executable, "-m", "automc"]
AN_HOUR = "search.time=1h"
HERE = Placement(1, 1, gpus=float(torch.cuda.is_available()))


def call(*arguments, expect=0):
    """In this process, which saves the imports."""
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done


def trials_here(config, given):
    """The workload, and a function that runs one trial on it, without the time that Ray and MLflow take to start."""
    inputs, timer = load_inputs(config, given), LatencyTimer(config.target)
    if config.pretrain:
        inputs = pretrain(inputs, None, 600)
    (measured, graph), original = measure_baseline(inputs, timer), inputs.original
    structure = analyse(original.model, original.inputs(2))
    workload = Workload(
        config, inputs.task, original, None, structure, measured.baseline, InputFormat({}, (), {}), None
    )
    rankings = original.rank(config.methods.prune, structure, inputs.task, workload.sample_size)
    training = set_up_training(inputs, workload, set())
    workload = replace(workload, rankings={config.methods.prune: rankings}, training=training)
    runner, others = TrialRunner(workload, HERE, timer), other_weights(graph, structure)

    def run(prune=None, bits=None, epochs=0):
        policy = applied_policy(config, ApplyRequest(Policy(), prune, bits), structure, others)
        request = TrialRequest(1, "long" if epochs else "repaired", policy, "applied", seconds=600, epochs=epochs)
        *_, report = runner.run(Assignment(request, None, 0.0, math.inf))
        assert report.trial.error is None, report.trial.traceback
        return report

    return workload, run


def tried_here(config, given, prune, epochs):
    """The baseline's metrics and one trial."""
    workload, run = trials_here(config, given)
    return workload.baseline.metrics, run(prune, epochs=epochs).trial


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def rows_of(run):
    with (run / "trials.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def outputs_of(file, inputs):
    return onnxruntime.InferenceSession(file).run(None, {"input": inputs.contiguous().numpy()})[0]


def accuracy_of(file, inputs, labels):
    return 100 * (outputs_of(file, inputs).argmax(1) == labels.numpy()).mean()
