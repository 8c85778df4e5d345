import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.engine import toy

CONFIG = """
model: {source: "toy.py:Net", weights: toy.pt}
data: {source: "toy.py:load"}
goal: {minimize: latency, max_drop: 3}
search: {time: 10m}
"""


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
