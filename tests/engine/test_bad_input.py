"""Each mistake is reported before Ray starts, and before anything is written."""

import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from automc.cli._app import app
from tests.engine import toy
from tests.engine.runs import call

MISTAKES = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
import toy

def shuffled_labels():
    inputs, labels = toy.examples(400, 0)
    return {"train": TensorDataset(inputs, labels.roll(1))}

def large_label():
    inputs, labels = toy.examples(40, 0)
    return toy.load() | {"test": TensorDataset(inputs, labels + 1)}

def grey():
    inputs, labels = toy.examples(40, 0)
    return {"train": TensorDataset(inputs[:, :1], labels)}

def huge():
    model = toy.Net()
    model.register_buffer("table", torch.zeros(1).expand(600_000_000), persistent=False)
    return model

class Unexportable(toy.Net):
    def forward(self, x):
        return super().forward(x) + 0 * torch.linalg.eigvalsh(x[:, 0]).sum()
"""


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["goal.max_drp=1"], "max_drop"),
        (["model.weights=absent.pt"], "absent.pt"),
        (["model.args.width=16"], "toy.pt"),
        (["data.source=null", "data.train=absent.parquet"], "absent.parquet"),
        (["data.source=mistakes.py:large_label"], "label 4"),
        (["data.source=mistakes.py:shuffled_labels"], "near chance"),
        (["data.source=mistakes.py:grey"], "cannot take a batch"),
        (["model.source=mistakes.py:huge"], "2 GB"),
        (["model.source=mistakes.py:Unexportable"], "cannot be exported"),
        (["space.exclude=[hed]"], "matches no layer"),
        (["goal.reward=toy.py:absent"], "absent"),
        (["goal.reward=toy.py:load"], "reward function"),
        (["search.controller=toy.py:Net"], "automc.Controller"),
        (["search.start_from=nowhere"], "start_from"),
        (["train.workers=999"], "train.workers"),
        (["space.channels=false", "space.blocks=false", "goal.minimize=macs"], "Nothing"),
        (["target.resource=phone"], "cluster.address is not set"),
        (["target.opset=13", "space.bits=[4]"], "no fewer bits"),
        (["target.runtime=NoSuchExecutionProvider"], "NoSuchExecutionProvider"),
        (["output=."], "other files"),
    ],
)
def test_a_mistake_is_named_with_status_2(project, settings, cause):
    (project / "mistakes.py").write_text(MISTAKES)
    result = CliRunner().invoke(app, ["search", "toy.yaml", *settings])
    message = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert (result.exit_code, len(message) <= 2) == (2, True), result.stderr
    assert cause in message[0]
    assert not (project / "runs").exists()


def test_a_pickle_among_the_weights_is_not_run(project):
    class Payload:
        def __reduce__(self):
            return (project / "ran").touch, ()

    torch.save({"state_dict": toy.Net().state_dict(), "extra": Payload()}, project / "toy.pt")
    call("search", "toy.yaml", expect=2)
    assert not (project / "ran").exists()


def test_importing_automc_loads_neither_torch_nor_ray():
    code = "import sys, automc; print(sorted({'torch', 'ray', 'optuna', 'mlflow'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
