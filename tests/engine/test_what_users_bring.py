"""Other tasks, tables, libraries' models and awkward structures, from the command to the file."""

import json
import runpy

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score, r2_score
from torchvision.ops import MLP

import automc
from automc.config import load_config
from automc.core import UserObjects
from automc.engine.prepare._inputs import load_inputs
from tests.engine import toy
from tests.engine.runs import AN_HOUR, call, outputs_of, summary_of

TABLE = """
model: {source: "torchvision.ops:MLP", args: {in_channels: 6, hidden_channels: [128, 128, 2]}}
data: {train: train.csv, test: test.csv, label: "y*"}
pretrain: {epochs: 15}
goal: {minimize: size, max_drop: 4}
"""


def write_tables(project, task):
    (project / "table.yaml").write_text(f"task: {task}{TABLE}")
    for seed, name in enumerate(("train", "test")):
        x = torch.randn(1500, 6, generator=torch.Generator().manual_seed(seed))
        y = torch.stack([x[:, 0] * x[:, 1], x[:, 2].abs() - x[:, 3]], 1)
        y = (y > 0.3).float() if task == "multilabel" else y
        np.savetxt(
            project / f"{name}.csv", torch.cat([x, y], 1), delimiter=",", header="a,b,c,d,e,f,y1,y2", comments=""
        )
    return x, y


def test_a_regression_is_pretrained_and_searched_into_int8(project):
    x, y = write_tables(project, "regression")
    result = automc.search(
        load_config("table.yaml").model_dump(include={"task", "model", "data", "pretrain"})
        | {"goal": {"minimize": "size", "max_drop": 4}, "search": {"trials": 1, "time": "1h"}}
    )
    assert (result.status, result.metric, result.trials.failed, result.warnings) == ("met", "r2", 0, ())
    assert result.best.test_score == pytest.approx(
        100 * r2_score(y, outputs_of("runs/search/best/model.onnx", x)), abs=0.01
    )
    assert result.best.test_score > 85
    assert result.best.size_bytes < result.baseline.size_bytes / 3
    assert automc.load("runs/search/best", model=MLP(6, [128, 128, 2]))(x).shape == y.shape


def test_inspect_says_that_its_score_is_from_before_pretraining(project):
    write_tables(project, "regression")
    assert "Warning: The score is from before `pretrain`" in call("inspect", "table.yaml").stdout


def test_a_multilabel_baseline_is_trained_once_and_kept_for_resuming(project):
    x, y = write_tables(project, "multilabel")
    command = ["apply", "table.yaml", "--prune", "0.5", "--bits", "8", "train.epochs=0", "output=run"]
    call(*command, AN_HOUR)
    summary, manifest = summary_of(project / "run"), json.loads((project / "run/best/manifest.json").read_text())
    assert summary["best"]["test_score"] == pytest.approx(
        100 * average_precision_score(y, outputs_of("run/best/model.onnx", x)), abs=0.01
    )
    assert (summary["metric"], summary["best"]["test_score"] > 90) == ("map", True)
    assert (manifest["classes"], manifest["preprocessing"]["features"]) == (["y1", "y2"], list("abcdef"))
    call(*command, "search.time=2h")
    assert summary_of(project / "run")["baseline"]["test_score"] == summary["baseline"]["test_score"]
    assert "different `pretrain`" in call(*command, "pretrain.epochs=3", expect=2).output
    assert load_file(project / "run/baseline/model.safetensors")["0.weight"].shape == (128, 6)


def test_without_labels_the_score_is_agreement_with_the_original(project, net):
    settings = ["data.label=none", "methods.prune=discrimination", "train.epochs=0", "output=run"]
    call("apply", "toy.yaml", "--prune", "0.75", *settings)
    summary, inputs = summary_of(project / "run"), toy.examples(400, 1)[0]
    agreeing = outputs_of("run/best/model.onnx", inputs).argmax(1) == net(inputs).argmax(1).numpy()
    assert (summary["metric"], summary["baseline"]["score"]) == ("agreement", 100)
    assert summary["best"]["score"] == pytest.approx(100 * agreeing.mean())
    assert 50 < summary["best"]["score"] < 100
    assert "accuracy" not in (project / "run/report.html").read_text().lower()
    assert "methods.distill" in call("search", "toy.yaml", "data.label=none", "methods.distill=false", expect=2).output


@pytest.mark.parametrize("source", ["timm:test_resnet.r160_in1k", "torchvision:squeezenet1_1"])
def test_a_librarys_model_brings_its_own_preprocessing(project, source):
    from torchvision.models import SqueezeNet1_1_Weights, squeezenet1_1

    if source.startswith("timm"):
        model = timm.create_model(source.removeprefix("timm:"))
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        mean = transform.transforms[-1].mean
    else:
        model, transform = squeezenet1_1(), SqueezeNet1_1_Weights.DEFAULT.transforms()
        mean = transform.mean
    torch.save(model.state_dict(), project / "hub.pt")
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)).resize(
        (420, 300), 3
    )
    (project / "photos/cat").mkdir(parents=True)
    picture.save(project / "photos/cat/1.png")
    config = {"model": {"source": source, "weights": "hub.pt"}, "data": {"train": "photos", "validation": "photos"}}
    found = load_inputs(load_config(config, ["data.classes=[cat, dog]"])).original.inputs(1)[0]
    assert (found - transform(picture)).abs().mean() < 0.03
    given = {"train": [(picture, 0)], "validation": [(picture, 0)]}
    smaller = load_inputs(load_config(config, ["data.image.size=96"]), UserObjects(data=given)).data.preprocessing
    assert (smaller["size"], smaller["mean"]) == ([96, 96], pytest.approx([float(each) for each in mean]))


AWKWARD = """
import runpy, torch
from torch.utils.data import TensorDataset

def build(file, name):
    torch.manual_seed(0)
    return runpy.run_path(file)["MODELS"][name]()

def load():
    return {"train": TensorDataset(torch.randn(100, 1, 28, 28))}
"""


def test_every_awkward_model_loses_a_quarter_of_its_macs_and_reloads(project, shared):
    (project / "awkward_source.py").write_text(AWKWARD)
    file, inputs = shared / "models/awkward.py", torch.randn(3, 1, 28, 28)
    for name, kind in runpy.run_path(file)["MODELS"].items():
        model = {"source": "awkward_source.py:build", "args": {"file": str(file), "name": name}}
        settings = [f"model={json.dumps(model)}", "data={source: 'awkward_source.py:load', label: none}"]
        call("apply", "toy.yaml", "--prune", "0.5", *settings, "train.epochs=0", f"output=runs/{name}")
        summary, best = summary_of(project / "runs" / name), project / "runs" / name / "best"
        assert summary["best"]["macs"] <= 0.75 * summary["baseline"]["macs"], name
        reloaded = automc.load(best, model=kind())(inputs).detach()
        np.testing.assert_allclose(outputs_of(best / "model.onnx", inputs), reloaded, atol=1e-4, err_msg=name)
