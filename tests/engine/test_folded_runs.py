"""Which runs fold the width of their convolutions, on CPUs with and without AVX-512 VNNI."""

import json

import onnx
import pytest

import automc
from automc.config import load_config
from automc.engine.prepare._width_folding import with_settled_folding
from automc.runtimes import runtime_of
from automc.runtimes.backends import _onnxruntime
from tests.engine import toy
from tests.engine.runs import accuracy_of, call, summary_of

APPLY = ["apply", "toy.yaml", "--bits", "8", "--prune", "0.8", "train.epochs=0"]


def on_a_cpu(monkeypatch, vnni):
    monkeypatch.setattr(_onnxruntime, "processor", lambda: "A CPU (avx512_vnni)" if vnni else "A CPU (avx2)")


def folds(settings):
    return runtime_of(with_settled_folding(load_config(settings)).target).int8_format.width_folding


def is_folded(path):
    return any(node.op_type == "Tile" for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"goal": {"minimize": "latency"}}, True),
        ({"goal": {"minimize": "size"}}, False),
        ({"goal": {"minimize": "latency", "limits": {"size": "1MB"}}}, False),
        ({"goal": {"minimize": "size"}, "target": {"width_folding": True}}, True),
    ],
)
def test_a_goal_in_size_is_not_folded_unless_the_user_asks(settings, expected, tmp_path, monkeypatch):
    on_a_cpu(monkeypatch, vnni=True)
    assert folds(settings | {"output": str(tmp_path)}) is expected


def test_a_run_keeps_its_form_on_another_cpu_and_litert_gets_the_plain_one(project, monkeypatch):
    for name, vnni in (("plain", False), ("folded", True)):
        on_a_cpu(monkeypatch, vnni)
        call(*APPLY, f"output={name}")
        file = project / name / "best/model.onnx"
        assert is_folded(file) == vnni
        assert summary_of(project / name)["best"]["score"] == pytest.approx(accuracy_of(file, *toy.examples(400, 1)))
        model = automc.load(file.parent, model=toy.Net())
        for suffix in ("onnx", "tflite"):
            automc.export(model, f"{name}.{suffix}")
        assert is_folded(f"{name}.onnx") == vnni

        on_a_cpu(monkeypatch, not vnni)
        assert folds({"output": name}) == vnni
        call(*APPLY, f"output={name}")
        call(*APPLY, f"output={name}", f"target.width_folding={json.dumps(vnni)}")
        refused = call(*APPLY, f"output={name}", f"target.width_folding={json.dumps(not vnni)}", expect=2)
        assert "target.width_folding" in refused.output
    assert (project / "folded.tflite").stat().st_size == (project / "plain.tflite").stat().st_size
