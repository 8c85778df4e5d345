"""The baseline file is the user's model, or the user is told why not."""

import inspect
from time import monotonic

import onnx
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import automc
from automc.config import load_config
from automc.core import ApplyRequest, AutomcError, ExportSpec, InputError, ModelFile, Policy, UserObjects
from automc.engine import run_search
from automc.engine.prepare._baseline import measure_baseline
from automc.engine.prepare._export import export_faithfully
from automc.engine.prepare._inputs import load_inputs
from automc.runtimes import LatencyTimer, Session, check_free_axes, export_float, quantizable_layers, serialise

CONFIG = {"task": "regression", "data": {"label": "none"}, "train": {"epochs": 0}, "search": {"time": "1h"}}


def given(model, inputs):
    return UserObjects(model, dict.fromkeys(("train", "validation"), inputs))


def rows(*shape):
    torch.manual_seed(0)
    return [(each, each.sum()) for each in torch.randn(128, *shape)]


def ragged():
    """Batches of sequences of 4 to 7 steps."""
    torch.manual_seed(0)

    def padded(sequences):
        return nn.utils.rnn.pad_sequence(sequences, batch_first=True), torch.zeros(len(sequences))

    return DataLoader([torch.randn(4 + at // 8, 8) for at in range(32)], 4, collate_fn=padded)


def exported(model, inputs):
    return export_faithfully(load_inputs(load_config(CONFIG), given(model, inputs)))


def measured(model, inputs, **data):
    config = load_config(CONFIG | {"data": data})
    return measure_baseline(load_inputs(config, given(model, inputs)), LatencyTimer(config.target))[0]


def line_of(model):
    """The first of its forward."""
    return f"test_faithful_export.py:{inspect.getsourcelines(model.forward)[1] + 1}"


class Branching(nn.Linear):
    def forward(self, x):
        if (x[:, 0] > self.threshold).any():
            return super().forward(torch.where(x[:, :1] > self.threshold, -x, x))
        return super().forward(x)


class Looping(nn.Linear):
    def forward(self, x):
        steps = [nn.Linear.forward(self, x.select(self.axis, at)) for at in range(x.shape[self.axis])]
        return torch.stack(steps) if self.axis == 0 else sum(steps)


def with_attributes(model, **attributes):
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize("data", [{"label": "none"}, {}])
def test_a_branch_that_few_examples_take_is_refused_with_its_line(data):
    model = with_attributes(Branching(8, 1), threshold=2)
    with pytest.raises(InputError, match=f"Python branches on the data at .*{line_of(model)}"):
        measured(model, rows(8), **data)


def test_a_branch_that_no_example_takes_is_warned_of():
    model = with_attributes(Branching(8, 4), threshold=100)
    warning = measured(model, rows(8), label="none").warnings[0]
    assert line_of(model) in warning
    assert "128 validation examples" in warning


def test_a_batch_that_does_not_hold_is_fixed():
    result = exported(with_attributes(Looping(8, 4), axis=0), rows(8))
    assert not result.spec.free_batch
    assert "only batches of 1" in result.warnings[0]


def test_a_length_that_does_not_hold_is_fixed():
    result = exported(with_attributes(Looping(8, 4), axis=1), ragged())
    assert (result.spec.free_batch, result.spec.free_axes) == (True, ())
    assert "only size 7 on axis 1 of input" in result.warnings[0]
    assert onnx.load_from_string(result.file.read()).graph.input[0].type.tensor_type.shape.dim[1].dim_value == 7


def test_a_compressed_file_that_takes_one_length_only_is_an_error():
    model, spec = with_attributes(Looping(8, 4), axis=1).eval(), ExportSpec(free_axes=((0, 1),))
    batch = torch.randn(2, 6, 8)
    with pytest.raises(AutomcError, match="input_axis_1 at size 3"):
        check_free_axes(Session(ModelFile(serialise(export_float(model, batch, spec)))), model, batch, spec)


def test_the_newer_exporter_steps_in_quietly_and_its_file_can_be_made_again(tmp_path, capfd):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.RMSNorm(72), nn.Linear(72, 4)
        )

    result = exported(build(), rows(3, 8, 8))
    assert (result.spec.dynamo, result.spec.free_batch, result.warnings) == (True, True, ())
    assert list(quantizable_layers(result.graph)) == ["0", "4"]
    assert capfd.readouterr() == ("", "")

    config = load_config(CONFIG | {"output": str(tmp_path / "run")})
    summary = run_search(config, monotonic(), given(build(), rows(3, 8, 8)), ApplyRequest(Policy(), bits=8))
    assert summary.best.score > 95
    automc.export(automc.load(tmp_path / "run/best", build()), tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "run/best/model.onnx").read_bytes()


def test_a_bug_in_automcs_own_passes_is_not_bad_input(monkeypatch):
    monkeypatch.setattr("automc.runtimes.export._export.fuse_layers", lambda graph: graph.nodes.pop())
    with pytest.raises(AutomcError, match="a bug") as caught:
        exported(nn.Sequential(nn.Linear(8, 4), nn.Tanh()), rows(8))
    assert not isinstance(caught.value, InputError)
