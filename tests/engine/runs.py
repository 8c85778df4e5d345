"""Runs the command, and reads what it leaves with none of automc's code."""

import csv
import json
import subprocess
import sys
import time

import onnxruntime
from typer.testing import CliRunner

from automc.cli._app import app
from automc.core import ApplyRequest, Policy, Trial
from automc.engine._clock import Clock
from automc.engine._search import _prepare
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._profiling import survey
from automc.engine.trial._runner import TrialRunner
from automc.runtimes import LatencyTimer
from automc.tracking import Progress

AUTOMC = [sys.executable, "-m", "automc"]


def search(*arguments, expect=0):
    done = subprocess.run([*AUTOMC, "search", *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def call(*arguments, expect=0):
    """In this process, which saves the imports."""
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done


def tried_here(config, given, prune, epochs):
    """The baseline's metrics and one trial, without the time that Ray takes to start."""
    clock, timer = Clock(600, time.monotonic()), LatencyTimer(config.target)
    progress = Progress(600, clock.spent, config.output)
    ready = _prepare(load_inputs(config, given), ApplyRequest(Policy(), prune), None, clock, timer, progress)
    workload = survey(ready.inputs, ready.measured, ready.menu, clock, timer, ready.applied).workload
    order = TrialRequest(
        Trial(1, "stopped", "long" if epochs else "repaired", ready.applied), seconds=600, epochs=epochs
    )
    *_, outcome = TrialRunner(workload, Placement(1, 1), timer).attempt(order)
    assert outcome.trial.error is None
    return ready.measured.goal.baseline, outcome.trial


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def rows_of(run):
    with (run / "trials.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def outputs_of(file, inputs):
    return onnxruntime.InferenceSession(file).run(None, {"input": inputs.contiguous().numpy()})[0]


def accuracy_of(file, inputs, labels):
    return 100 * (outputs_of(file, inputs).argmax(1) == labels.numpy()).mean()
