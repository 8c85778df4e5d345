"""The examples of docs/extending.md, added to a copy of the package just as the page says, in one real search."""

import json
import re
import shutil
import subprocess
import sys

import onnx

from tests.engine.runs import rows_of, summary_of
from tests.manual import ROOT, examples

USER = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))

def load():
    model, inputs = build(), 8 * torch.randn(600, 8)
    counts = model(inputs).detach().exp()
    return {"train": TensorDataset(inputs[:400], counts[:400]), "validation": TensorDataset(inputs[400:], counts[400:])}
"""
CONFIG = """
task: counting
model: {source: "user.py:build"}
data: {source: "user.py:load"}
target: {runtime: reference, opset: 19}
goal: {minimize: latency, max_drop: 40}
space: {channels: false, bits: [32]}
search: {time: 1h, trials: 2, parallel: 1}
train: {epochs: 0}
"""
SEARCH = """
import automc
automc.search("counts.yaml")
print(type(automc.load("runs/counts/best", trust_code=True)[1]).__name__)
"""


def add_to_the_package(home, source, registration):
    path = source.partition("\n")[0].removeprefix("# ")
    (home / path).write_text(source)
    name, registry, line = re.fullmatch(r"# In (\w+), in (\S+)\n(.*\n)", registration).groups()
    text, count = re.subn(rf"(?m)^{name}\b.*= [({{]\n", lambda start: start[0] + line, (home / registry).read_text())
    assert count == 1
    if "automc." not in line:
        imported = re.findall(r"(?m)^class (\w+)", source)[-1]
        text = text.replace(f"\n{name}", f"\nfrom {path[:-3].replace('/', '.')} import {imported}\n{name}", 1)
    (home / registry).write_text(text)


def test_a_task_a_method_and_a_runtime_are_each_one_file_and_a_registry_line(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "automc", tmp_path / "automc")
    blocks = examples("docs/extending.md", "python")
    for source, registration in zip(blocks[::2], blocks[1::2], strict=True):
        add_to_the_package(tmp_path, source, registration)
    (tmp_path / "user.py").write_text(USER)
    (tmp_path / "counts.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    done = subprocess.run([sys.executable, "-c", SEARCH], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    run = tmp_path / "runs/counts"
    summary = summary_of(run)
    assert (summary["metric"], "reference evaluator" in summary["hardware"]) == ("within_one", True)
    assert {row["error"] for row in rows_of(run)} == {""}
    assert json.loads((run / "best/policy.json").read_text())["settings"] == {"keeps_gelu": 0}
    assert "Erf" not in {node.op_type for node in onnx.load(run / "best/model.onnx").graph.node}
    assert done.stdout.endswith("\nReLU\n")
