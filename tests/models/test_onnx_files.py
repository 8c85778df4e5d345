import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import nn

from automc.config import ModelConfig
from automc.core import ExportSpec, InputError
from automc.graph import analyse
from automc.models import build_model, check_against_source, predict
from automc.runtimes import Session, export_float, lines_that_read_data, serialise, simplified, trace

pytest.importorskip("onnx2torch")


class Net(nn.Module):
    """With what newer opsets changed, what fixes a batch size, and a linear layer over a sequence."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(8, 12, 3, 1, 1), nn.LayerNorm(12)
        self.token = nn.Parameter(torch.randn(1, 1, 12))
        self.grow, self.shrink, self.head = nn.Linear(12, 24), nn.Linear(24, 12), nn.Linear(12, 4)

    def forward(self, x):
        left, right = F.relu6(self.first(x)).chunk(2, 1)
        maps = self.second(F.interpolate(left * right, scale_factor=2))
        rows = torch.cat([self.token.expand(x.shape[0], -1, -1), maps.flatten(2).transpose(1, 2)], 1)
        rows = rows + self.shrink(F.gelu(self.grow(self.norm(rows))))
        return self.head(rows.mean(1)), F.adaptive_avg_pool2d(maps, 1).view(x.shape[0], -1)


def exported(path, opset=18, free=True):
    torch.manual_seed(0)
    model, axes = Net().eval(), {"picture": {0: "n"}} if free else None
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["picture"], "output_names": ["kind", "summary"]}
        torch.onnx.export(
            model, (torch.zeros(1, 3, 8, 8),), path, **names, opset_version=opset, dynamic_axes=axes, dynamo=False
        )
    return model, ModelConfig(source=str(path))


@pytest.mark.parametrize(("opset", "free"), [(11, True), (17, False), (18, True), (20, False)])
def test_a_file_becomes_layers_that_take_any_batch(tmp_path, opset, free):
    (original, config), images = exported(tmp_path / "net.onnx", opset, free), torch.randn(3, 3, 8, 8)
    model = build_model(config)
    torch.testing.assert_close(predict(model, images), list(original(images)), atol=1e-5, rtol=1e-4)
    check_against_source(config, model, images)
    structure = analyse(model, images)
    assert len(structure.layers) == 5
    assert any(group.width == 24 for group in structure.groups.values())


def test_a_free_batch_stays_free_where_sizes_are_read_after_a_reshape(tmp_path):
    class Tokens(Net):
        def forward(self, x):
            rows = x.reshape(x.shape[0], -1, 12)
            rows = torch.cat([self.token.expand(rows.shape[0], -1, -1), rows], 1)
            rows = rows[:, None, 1:].squeeze(1)
            return self.head(rows.reshape(rows.shape[0], 16, 12))

    original, images, path = Tokens().eval(), torch.randn(3, 3, 8, 8), tmp_path / "net.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(original, (images,), path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
    graph = export_float(build_model(ModelConfig(source=str(path))), images[:1])
    torch.testing.assert_close(Session(serialise(graph)).predict(images), [original(images)], atol=1e-5, rtol=1e-4)


def test_a_files_numbered_names_are_kept_and_its_reshapes_are_not_taken_for_branches(tmp_path):
    original, images = Net().eval(), torch.randn(1, 3, 8, 8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(original, (images,), tmp_path / "net.onnx", opset_version=17, dynamo=False)
    names = [slot.name for slot in onnx.load(tmp_path / "net.onnx").graph.output]
    assert all(name.isdigit() for name in names)
    model = build_model(ModelConfig(source=str(tmp_path / "net.onnx")))
    graph, lines = trace(model, images, ExportSpec(free_batch=False))
    assert graph.output_names == names
    assert lines_that_read_data(model, images, lines) == []
    found = Session(serialise(simplified(graph, model))).predict(images)
    torch.testing.assert_close(found, list(original(images)), atol=1e-5, rtol=1e-4)


def test_a_conversion_that_differs_from_the_file_is_refused(tmp_path):
    _, config = exported(tmp_path / "net.onnx")
    model = build_model(config)
    next(model.parameters()).data *= 1.1
    with pytest.raises(InputError, match="gives another `kind` than the file"):
        check_against_source(config, model, torch.randn(2, 3, 8, 8))


def saved(path, *nodes):
    values = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4, 4])] for name in "xy"]
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(helper.make_graph(nodes, "graph", *values), opset_imports=opsets, ir_version=9), path)
    return ModelConfig(source=str(path))


def test_every_operator_that_stops_the_conversion_is_named(tmp_path):
    config = saved(tmp_path / "a.onnx", helper.make_node("Trilu", ["x"], ["t"]), helper.make_node("Sinh", ["t"], ["y"]))
    with pytest.raises(InputError, match=r"cannot convert these operators of .*: Trilu, Sinh$"):
        build_model(config)


def test_a_part_of_a_shape_is_exported_as_that_part(tmp_path):
    nodes = (
        helper.make_node("Shape", ["x"], ["batch"], end=1),
        helper.make_node("Constant", [], ["rest"], value_ints=[1, 1]),
        helper.make_node("Concat", ["batch", "rest"], ["shape"], axis=0),
        helper.make_node("Expand", ["x", "shape"], ["y"]),
    )
    model, inputs = build_model(saved(tmp_path / "a.onnx", *nodes)), torch.randn(3, 4, 4)
    torch.testing.assert_close(Session(serialise(export_float(model, inputs[:1]))).predict(inputs), [inputs])


def test_a_nodes_name_stays_text(tmp_path):
    config = saved(tmp_path / "a.onnx", helper.make_node("Relu", ["x"], ["y"], name='2 "quoted" \\ name\n'))
    inputs = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)
    wanted = onnxruntime.InferenceSession(config.source).run(None, {"x": inputs})
    np.testing.assert_array_equal(predict(build_model(config), torch.from_numpy(inputs)), wanted)


@pytest.mark.parametrize(
    ("content", "words"), [(None, "No such file"), (b"", "not a valid"), (b"<html>", "not a valid")]
)
def test_a_bad_file_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "a.onnx").write_bytes(content)
    with pytest.raises(InputError, match=words):
        build_model(ModelConfig(source=str(tmp_path / "a.onnx")))
