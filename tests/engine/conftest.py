"""Searches end by a count of trials, epochs or steps, and have an hour, so that no outcome depends on the machine.

Only a search that neither trains nor minimizes latency, one trial at a time, chooses the same policies everywhere.
Of any other, assert only what holds whatever it chose.
"""

import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.engine import toy

CONFIG = """
model: {source: "toy.py:Net", weights: toy.pt}
data: {source: "toy.py:load"}
goal: {minimize: latency, max_drop: 3}
search: {time: 1h, parallel: 1}
"""


@pytest.fixture(autouse=True)
def _one_mlflow_store(tmp_path_factory, monkeypatch):
    """A store takes seconds to create."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.getbasetemp()}/mlflow.db")


@pytest.fixture
def default_store(_one_mlflow_store, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")


@pytest.fixture(scope="session")
def net():
    torch.manual_seed(0)
    model = toy.Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for step in range(60):
        inputs, labels = toy.examples(32, 100 + step)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture
def project(net, tmp_path, monkeypatch):
    """The working directory, holding a user's files."""
    shutil.copy(toy.__file__, tmp_path)
    torch.save(net.state_dict(), tmp_path / "toy.pt")
    (tmp_path / "toy.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    return tmp_path
