import json

import onnx
import pytest
import torch
import torch.nn.functional as F

import automc
from tests.engine import toy
from tests.engine.runs import accuracy_of, call, rows_of, summary_of


def apply(*arguments, expect=0):
    return call("apply", "toy.yaml", "train.epochs=0", *arguments, expect=expect)


def layers_of(folder):
    return json.loads((folder / "policy.json").read_text())["layers"]


def test_every_method_at_once_is_trained_reloaded_and_exported_again(project):
    methods = ["methods.prune=lasso", "methods.quantize=codebook", "space.exclude=[head]", "goal.limits.size=1kB"]
    call("apply", "toy.yaml", "--prune", "0.5", "--bits", "4", "--sparsity", "2:4", "train.epochs=6", *methods)
    (run,) = project.glob("runs/toy-apply-prune0.5-bits4-sparsity0.5-*")
    summary, (row,), layers = summary_of(run), rows_of(run), layers_of(run / "best")
    assert (summary["status"], summary["best"]["trial"], row["fidelity"]) == ("unmet", 1, "long")
    assert layers["blocks.0.conv1"] == {"channels": 16, "bits": 4, "activation_bits": 8, "sparsity": 0.5}
    assert layers["head"] == {"channels": 4, "bits": 32, "activation_bits": 32, "sparsity": 0.0}
    assert summary["best"]["size_bytes"] < summary["baseline"]["size_bytes"] / 15
    assert summary["best"]["score"] == pytest.approx(accuracy_of(run / "best/model.onnx", *toy.examples(400, 1)))
    assert summary["best"]["score"] > 85

    small = automc.load(run / "best", model=toy.Net())
    automc.export(small, "again.onnx")
    assert (project / "again.onnx").read_bytes() == (run / "best/model.onnx").read_bytes()

    # Taught the labels in another order, it is a different model in a file of the same kind.
    optimizer = torch.optim.Adam(small.train().parameters(), 0.01)
    for step in range(80):
        inputs, labels = toy.examples(32, 100 + step)
        optimizer.zero_grad()
        F.cross_entropy(small(inputs), 3 - labels).backward()
        optimizer.step()
    automc.export(small, "retrained.onnx", calibration=toy.examples(128, 3)[0])
    inputs, labels = toy.examples(400, 1)
    assert accuracy_of("retrained.onnx", inputs, 3 - labels) > 80
    assert (project / "retrained.onnx").stat().st_size < 1.15 * summary["best"]["size_bytes"]
    assert small.training
    with pytest.raises(automc.InputError, match=r"automc\.load returned"):
        automc.export(toy.Net(), "other.onnx")
    with pytest.raises(automc.InputError, match="calibration"):
        automc.export(small, "other.onnx", calibration=torch.zeros(2, 5))


def test_what_is_not_named_stays_and_a_saved_policy_gives_the_same_architecture(project):
    written = {"layers": {"blocks.1.conv1": {"channels": 5}}, "removed_blocks": ["blocks.0"]}
    (project / "mine.json").write_text(json.dumps(written))
    apply("--policy", "mine.json", "output=first")
    assert {name: (layer["channels"], layer["bits"]) for name, layer in layers_of(project / "first/best").items()} == {
        **{"stem.0": (32, 32), "blocks.1.conv1": (5, 32), "blocks.1.conv2": (32, 32), "head": (4, 32)}
    }
    apply("--policy", "first/best/policy.json", "output=second")
    shapes = [
        [tensor.dims for tensor in onnx.load(f"{run}/best/model.onnx").graph.initializer] for run in ("first", "second")
    ]
    assert shapes[0] == shapes[1]
    assert "different `policy`" in apply("--bits", "8", "output=second", expect=2).output


@pytest.mark.parametrize("bits", ["8", "4"])
def test_a_policy_with_ranks_is_rounded_trained_reloaded_and_exported_again(project, bits):
    layers = {f"blocks.{block}.conv{conv}": {"channels": 32, "rank": 12} for block in (0, 1) for conv in (1, 2)}
    (project / "mine.json").write_text(json.dumps({"layers": layers}))
    apply("--policy", "mine.json", "--bits", bits, "train.epochs=2", "output=run")
    summary, file = summary_of(project / "run"), project / "run/best/model.onnx"
    assert summary["best"]["macs"] < 0.3 * summary["baseline"]["macs"]
    assert summary["best"]["size_bytes"] < summary["baseline"]["size_bytes"] / 7
    assert summary["best"]["score"] > summary["baseline"]["score"] - 3
    assert "rank 12" in (project / "run/report.html").read_text()
    automc.export(automc.load(file.parent, model=toy.Net()), "again.onnx")
    assert (project / "again.onnx").read_bytes() == file.read_bytes()


def test_pruning_on_top_of_a_policy_undoes_the_factors_that_no_longer_save(project):
    layers = {"blocks.0.conv1": {"channels": 32, "rank": 12}, "blocks.0.conv2": {"channels": 32, "rank": 40}}
    (project / "mine.json").write_text(json.dumps({"layers": layers}))
    apply("--policy", "mine.json", "--prune", "0.5", "output=run")
    assert [layers_of(project / "run/best")[name].get("rank") for name in layers] == [12, None]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prune", "50"], "--prune is the share"),
        (["--prune", "nan"], "--prune is the share"),
        (["--bits", "12"], "--bits must be 2 to 8"),
        (["--bits", "16"], "need float16 kernels"),
        (["--sparsity", "1"], "--sparsity must be"),
        (["--sparsity", "most"], "--sparsity must be"),
        (["--sparsity", "0.9", "methods.sparsity=2:4"], "must be 0 or 0.5"),
        (["--policy", "absent.json"], "cannot be read"),
        ({"layers": {"blocks.1.conv": {"channels": 5}}}, "Did you mean 'blocks.1.conv2'"),
        ({"layers": {"head": {"channels": 2}}}, "the model's output"),
        ({"layers": {"blocks.1.conv1": {"channels": 33}}}, "must have 32"),
        ({"layers": {"stem.0": {"channels": 8}, "blocks.1.conv2": {"channels": 9}}}, "must have 8"),
        ({"layers": {"head": {"channels": 4, "bits": 1}}}, "bits must be 2 to 8"),
        ({"layers": {"head": {"channels": 4, "bit": 4}}}, "layers.head.bit"),
        ({"layers": {"head": {"channels": 4, "rank": 2}}}, "only a 2-D convolution"),
        ({"layers": {"stem.0": {"channels": 32, "rank": 10}}}, "from 1 to 9"),
        ({"layers": {"stem.0": {"channels": 32, "rank": 0}}}, "from 1 to 9"),
        ({"removed_blocks": ["stem"]}, "not a removable block"),
        ({"overrides": {"model.source": "other.py:Net"}}, "not a hyperparameter"),
        ({"overrides": {"train.lr": "fast"}}, "train.lr"),
        ({"format": 2}, "newer automc"),
    ],
)
def test_a_bad_request_names_its_cause_and_writes_nothing(project, arguments, cause):
    if isinstance(arguments, dict):
        (project / "mine.json").write_text(json.dumps(arguments))
        arguments = ["--policy", "mine.json"]
    assert cause in apply(*arguments, expect=2).output
    assert not (project / "runs").exists()


def test_inspect_gives_each_layers_cost_and_the_reason_for_what_is_left_out(project):
    found = json.loads(call("inspect", "toy.yaml", "--json", "space.exclude=[blocks.1.conv1]").stdout)
    layers = {layer["name"]: layer for layer in found["layers"]}
    assert sum(layer["macs"] for layer in layers.values()) == found["baseline"]["macs"]
    assert (layers["blocks.0.conv2"]["group"], layers["blocks.0.conv2"]["block"]) == ("stem.0", "blocks.0")
    assert (layers["blocks.0.conv1"]["bits"], layers["blocks.1.conv1"]["bits"]) == ([8, 32], [32])
    assert "space.exclude" in layers["blocks.1.conv1"]["left_whole"]
    assert "output" in layers["head"]["left_whole"]
    assert {"sparsity", "weights under 8 bits"} <= found["left_out"].keys()
    assert "Weight bits: 2, 3, 4, 5, 6, 8, 32" in call("inspect", "toy.yaml", "goal.minimize=size").stdout
    assert not (project / "runs").exists()


@pytest.mark.parametrize(("runtime", "file"), [("litert", "model.tflite"), ("openvino", "model.onnx")])
def test_another_runtime_scores_times_and_sizes_its_own_file(project, runtime, file):
    apply("--bits", "8", f"target.runtime={runtime}", "output=run")
    summary = summary_of(project / "run")
    assert runtime in summary["hardware"].lower()
    assert summary["best"]["score"] == pytest.approx(summary["baseline"]["score"], abs=2)
    for name in ("baseline", "best"):
        assert summary[name]["size_bytes"] == (project / "run" / name / file).stat().st_size


def test_a_command_supplies_every_latency_and_an_older_opset_is_written(project):
    (project / "time it.sh").write_text('#!/bin/sh\nwc -c < "$1"\n')
    apply("--bits", "8", "target.command=sh 'time it.sh'", "target.opset=13", "output=run")
    summary = summary_of(project / "run")
    for name in ("baseline", "best"):
        assert summary[name]["latency_ms"] == pytest.approx(summary[name]["size_bytes"])
    assert onnx.load("run/best/model.onnx").opset_import[0].version == 13


def test_float16_halves_the_file_where_the_target_has_its_kernels(project, monkeypatch):
    monkeypatch.setattr("automc.runtimes.backends._providers.Provider.has_float16", True)
    apply("--bits", "16", "target.runtime=CPUExecutionProvider", "output=half")
    summary = summary_of(project / "half")
    assert summary["best"]["size_bytes"] < 0.55 * summary["baseline"]["size_bytes"]
    assert summary["best"]["score"] == pytest.approx(summary["baseline"]["score"], abs=1)
    automc.export(automc.load("half/best", model=toy.Net()), "again.onnx")
    assert (project / "again.onnx").read_bytes() == (project / "half/best/model.onnx").read_bytes()
