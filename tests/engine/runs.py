"""Runs the command, and reads what it leaves with none of automc's code."""

import csv
import json
import subprocess
import sys

import onnxruntime
from typer.testing import CliRunner

from automc.cli._app import app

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


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def rows_of(run):
    with (run / "trials.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def outputs_of(file, inputs):
    return onnxruntime.InferenceSession(file).run(None, {"input": inputs.contiguous().numpy()})[0]


def accuracy_of(file, inputs, labels):
    return 100 * (outputs_of(file, inputs).argmax(1) == labels.numpy()).mean()
