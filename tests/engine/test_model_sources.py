"""Models that are rewritten or converted on loading, from their source to their file and back."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import automc
from automc.config import load_config
from automc.core import Normalisation, UserObjects
from automc.engine.prepare._inputs import load_inputs
from automc.models import build_model, weights_digest
from tests.engine.runs import call, summary_of, tried_here
from tests.models.test_onnx_files import exported

SOURCE = """
import torch
from torch import nn
from torch.utils.data import DataLoader

class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(16, 16), nn.Linear(16, 2), nn.Linear(2, 16)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

class Net(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.first, self.head, self.scale = Adapted(), nn.utils.parametrizations.weight_norm(nn.Linear(16, 3)), scale
        self.encoder = nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(self.scale * self.first(x)).mean(1))

def compiled_half():
    return torch.compile(Net().half(), backend="eager")

def sequences():
    def padded(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.zeros(len(rows))

    rows = [torch.randn(3 + at // 8 % 5, 16) for at in range(96)]
    parts = {"train": rows[:64], "validation": rows[64:]}
    return {name: DataLoader(part, 8, collate_fn=padded) for name, part in parts.items()}

def images():
    return {name: [(torch.randn(3, 8, 8), 0) for _ in range(64)] for name in ("train", "validation")}
"""


def config_for(folder, source, data="sequences", **model):
    (folder / "nets.py").write_text(SOURCE)
    document = {
        "task": "regression",
        "model": {"source": source, **model},
        "data": {"source": f"nets.py:{data}", "label": "none"},
        "train": {"epochs": 0},
        "output": str(folder / "run"),
    }
    (folder / "config.yaml").write_text(json.dumps(document))
    return folder / "config.yaml"


def test_a_rewritten_model_is_pruned_and_is_loaded_from_the_users_own_class(tmp_path):
    path = config_for(tmp_path, "nets.py:compiled_half")
    call("apply", str(path), "--prune", "0.25", f"output={tmp_path}/run")
    best, own = tmp_path / "run/best", build_model(load_config(path).model)
    rebuilt, session = automc.load(best, own), onnxruntime.InferenceSession(best / "model.onnx")
    assert rebuilt.encoder.self_attn.q_proj.out_features == 12
    assert isinstance(own.encoder.self_attn, nn.MultiheadAttention)
    assert summary_of(tmp_path / "run")["best"]["score"] > 80
    for length in (2, 9):
        inputs = torch.randn(3, length, 16)
        np.testing.assert_allclose(session.run(None, {"input": inputs.numpy()})[0], rebuilt(inputs).detach(), atol=1e-4)


def test_a_search_that_began_without_rewrites_resumes_without_them(tmp_path):
    config = load_config(config_for(tmp_path, "nets.py:Net"))
    today = load_inputs(config)
    torch.manual_seed(config.seed)
    assert today.identity["model.weights"] == weights_digest(build_model(config.model))
    earlier = {key: value for key, value in today.identity.items() if key != "model.normalisation"}
    assert earlier != today.identity
    shutil.copytree(Path(__file__).parents[1] / "releases/first/run", tmp_path / "run")
    (tmp_path / "run/automc.json").write_text(json.dumps({"format": 1, "identity": earlier}))
    resumed = load_inputs(config)
    assert (resumed.identity, resumed.original.normalisation) == (earlier, Normalisation())


def test_a_model_built_from_searched_arguments_is_rewritten_too(tmp_path):
    inputs = load_inputs(load_config(config_for(tmp_path, "nets.py:Net", args={"scale": {"choices": [1, 2]}})))
    variant = inputs.source(scale=2)
    variant.load_state_dict(inputs.original.model.state_dict())
    assert (variant.scale, type(variant.head)) == (2, nn.Linear)


def test_an_onnx_file_is_compressed_and_keeps_its_names(tmp_path):
    exported(tmp_path / "net.onnx", opset=20)
    path, images = config_for(tmp_path, "net.onnx", "images"), torch.randn(3, 3, 8, 8)
    baseline, pruned = tried_here(load_config(path), UserObjects(), prune=0.25, epochs=0)
    assert pruned.metrics.macs < baseline.macs
    call("apply", str(path), "--bits", "8", f"output={tmp_path}/run")
    (found,) = onnxruntime.InferenceSession(tmp_path / "run/best/model.onnx").run(["kind"], {"picture": images.numpy()})
    rebuilt = pickle.loads(pickle.dumps(automc.load(tmp_path / "run/best", trust_code=True)))
    np.testing.assert_allclose(found, rebuilt(images)[0].detach(), atol=0.05)
