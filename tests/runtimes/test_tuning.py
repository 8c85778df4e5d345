"""The forms that are written for ONNX Runtime's CPU provider: that it runs them, and that they are still the model."""

from collections import Counter

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.config import TargetConfig
from automc.core import ExportSpec, Int8Format, ModelFile
from automc.runtimes import Session, calibrate, export_float, quantize_graph, runtime_of, serialise, tuned
from tests.runtimes.files import distance, kernels_of

TUNED = Int8Format(tuned=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def with_int8(graph, layers, inputs, int8=TUNED):
    return serialise(quantize_graph(graph, layers, calibrate(graph, layers, inputs, 1, int8), int8))


def operators(file):
    return Counter(node.op_type for node in onnx.load_from_string(file).graph.node)


class Encoder(nn.Module):
    """Its input holds 0 for padding. The heads are narrower than the stream, as after pruning."""

    def __init__(self, attend, hide=None, read=lambda x: x):
        super().__init__()
        self.table, self.places = nn.Embedding(50, 16), nn.Embedding(64, 16)
        self.register_buffer("positions", torch.arange(64)[None])
        self.attend, self.hide, self.read = attend, hide, read
        self.mix, self.parts = nn.Linear(16, 36), nn.ModuleList(nn.Linear(16, 12) for _ in range(3))
        self.out, self.norm = nn.Linear(12, 16), nn.LayerNorm(16)

    def forward(self, ids):
        x = self.table(ids) + self.places(self.positions[:, : ids.shape[1]])
        mask = None
        if self.hide:
            places = torch.arange(ids.shape[1])
            shown = self.hide((ids != 0)[:, None, None], places[:, None], places)
            mask = torch.where(shown.expand(ids.shape[0], 1, ids.shape[1], ids.shape[1]), 0.0, -1e9)
        mixed = self.attend(self, x, mask).transpose(1, 2).reshape(*x.shape[:2], -1)
        return self.read(self.norm(self.out(mixed) + x))


def eager(model, x, mask):
    query, key, value = (part(x).view(*x.shape[:2], -1, 4).transpose(1, 2) for part in model.parts)
    scores = query @ key.transpose(2, 3) / 0.7
    return (scores if mask is None else scores + mask).softmax(-1) @ value


def packed(model, x, mask):
    parts = model.mix(x).reshape(*x.shape[:2], 3, 3, 4).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(*parts.unbind(0), mask)


def reordered(model, x, mask):
    parts = model.mix(x).reshape(*x.shape[:2], 3, 3, 4).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(parts[2] * 3, parts[0], parts[1], mask)


def over_queries(model, x, mask):
    query, key, value = (part(x).view(*x.shape[:2], -1, 4).transpose(1, 2) for part in model.parts)
    return (query @ key.transpose(2, 3)).softmax(2) @ value


def padding(real, queries, keys):
    return real & (queries >= 0)


def causal(real, queries, keys):
    return real & (keys <= queries)


def windowed(real, queries, keys):
    return real & (queries - keys < 20)


def texts(count, length):
    lengths = torch.randint(1, length + 1, (count, 1))
    return torch.randint(1, 50, (count, length)) * (torch.arange(length) < lengths)


@pytest.mark.parametrize(
    ("attend", "hide", "is_fused"),
    [
        (eager, padding, True),
        (eager, None, True),
        (packed, padding, True),
        (reordered, None, True),
        (eager, causal, False),
        (eager, windowed, False),
        (over_queries, None, False),
    ],
)
def test_attention_is_fused_only_where_the_operator_computes_the_same(attend, hide, is_fused, tmp_path):
    model = Encoder(attend, hide).eval()
    graph = export_float(model, texts(1, 7), ExportSpec(free_axes=((0, 1),)))
    # With only this table in int8, little rounding is left to hide a mistake.
    file = with_int8(graph, ["places"], texts(8, 7))
    onnx.checker.check_model(file)
    kernels = kernels_of(file, tmp_path)
    assert (b"MultiHeadAttention" in file, "Softmax" in kernels) == (is_fused, not is_fused)
    assert "SkipLayerNormalization" not in kernels
    for batch in (texts(1, 1), texts(4, 30), torch.randint(1, 50, (2, 30))):
        assert distance(Session(file).predict(batch)[0], model(batch)) < 0.01


@pytest.mark.parametrize("attend", [eager, packed])
def test_a_classifier_attends_only_from_the_token_that_it_reads(attend):
    model = Encoder(attend, padding, lambda x: x[:, 0]).eval()
    graph = export_float(model, texts(1, 7), ExportSpec(free_axes=((0, 1),)))
    file, batch = with_int8(graph, ["mix", "parts.0", "parts.1", "parts.2", "out"], texts(32, 7)), texts(4, 9)
    assert distance(Session(file).predict(batch)[0], model(batch)) < 0.02
    probe = onnx.load_from_string(file)
    (attention,) = (node for node in probe.graph.node if node.op_type == "If")
    probe.graph.output.append(onnx.ValueInfoProto(name=attention.output[0]))
    assert Session(probe.SerializeToString()).predict(batch)[1].shape == (4, 1, 12)


def test_a_padding_mask_is_one_row_and_no_shape_is_computed_between_the_layers():
    graph = export_float(Encoder(eager, padding).eval(), texts(1, 7), ExportSpec(free_axes=((0, 1),)))
    assert not {"Range", "Expand", "And"} & {node.op_type for node in graph.nodes}
    assert all(node.input[1] in graph.constants for node in graph.nodes if node.op_type == "Reshape")


def test_a_mask_whose_length_is_computed_stays_right():
    class Cut(Encoder):
        def forward(self, ids):
            return super().forward(ids[:, : ids.shape[1] // 2 + 1])

    model, batch = Cut(eager, padding).eval(), texts(3, 12)
    graph = export_float(model, texts(1, 7), ExportSpec(free_axes=((0, 1),)))
    assert distance(Session(with_int8(graph, ["places"], batch)).predict(batch)[0], model(batch)) < 0.01


@pytest.mark.parametrize("keys", [{"runtime": "openvino"}, {"runtime": "litert"}, {"runtime": "cuda"}, {"opset": 17}])
def test_other_targets_get_only_standard_operators(keys):
    target = TargetConfig(**keys)
    graph = export_float(Encoder(eager, padding).eval(), texts(1, 7), ExportSpec(opset=target.opset))
    file = with_int8(graph, ["out"], texts(8, 7), runtime_of(target).int8_format)
    assert [each.domain for each in onnx.load_from_string(file).opset_import] == [""]


def test_with_a_free_batch_a_linear_layer_takes_its_bias_along_as_in_a_plain_export(tmp_path):
    model, batch = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).eval(), torch.randn(3, 5, 8)
    file = serialise(tuned(export_float(model, batch[:1]), TUNED))
    assert kernels_of(file, tmp_path).keys() == {"Gemm", "Gelu", "Reshape"}
    torch.testing.assert_close(Session(file).predict(batch)[0], model(batch))


@pytest.mark.parametrize(
    ("rows", "columns", "size", "resizes"),
    [
        (slice(3, 20), slice(0, 29), (8, 12), 0),
        (slice(5, None), slice(None), (16, 4), 0),
        (slice(None), slice(None), (24, 28), 0),
        (slice(3, 20), slice(0, 29), (9, 12), 1),
        (slice(3, 9), slice(2, 9), (8, 8), 1),
    ],
)
def test_an_input_is_cropped_and_shrunk_by_matrix_products(rows, columns, size, resizes):
    class Cropping(nn.Module):
        def forward(self, x):
            return F.interpolate(x[:, :, rows, columns], size, mode="bilinear")

    batch = torch.randn(2, 3, 24, 30)
    file = serialise(tuned(export_float(Cropping(), batch[:1]), TUNED))
    assert operators(file)["Resize"] == resizes
    torch.testing.assert_close(Session(file).predict(batch)[0], Cropping()(batch), atol=1e-4, rtol=0)


def test_a_gate_that_is_repeated_along_a_row_changes_no_value_and_no_layout(tmp_path):
    class Gated(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            return self[2](x * self[1](x.mean((2, 3), keepdim=True)).sigmoid())

    model, batch = Gated(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1)).eval(), torch.randn(8, 4, 5, 16)
    files = [with_int8(export_float(model, batch[:1]), list("012"), batch, int8) for int8 in (Int8Format(), TUNED)]
    assert kernels_of(files[1], tmp_path) == kernels_of(files[0], tmp_path) + Counter(Tile=1)
    assert torch.equal(*(Session(file).predict(batch)[0] for file in files))


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "litert"])
def test_silu_between_int8_layers_runs_in_float_and_the_file_still_runs_elsewhere(runtime):
    model, images = nn.Sequential(nn.Conv2d(3, 16, 3), nn.SiLU(), nn.Conv2d(16, 8, 1)).eval(), torch.randn(32, 3, 8, 8)
    file = with_int8(export_float(model, images[:1]), ["0", "2"], images)
    assert (operators(file)["QuickGelu"], operators(file)["Sigmoid"]) == (1, 0)
    runner = runtime_of(TargetConfig(runtime=runtime)).open(ModelFile(file), 1)
    assert distance(runner.predict(images[:1])[0], model(images[:1])) < 0.05
