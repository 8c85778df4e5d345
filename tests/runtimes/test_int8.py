"""int8 of every kind of weight, and of activations that one plain range would ruin."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.config import TargetConfig
from automc.core import Calibration, ExportSpec, Int8Format, ModelFile
from automc.runtimes import (
    Session,
    calibrate,
    export_float,
    left_float,
    quantizable_layers,
    quantize_graph,
    runtime_of,
    serialise,
)
from tests.nets import images
from tests.runtimes.files import distance, kernels_of


def tokens(count):
    return torch.randint(1, 400, (count, 6), generator=torch.Generator().manual_seed(count))


def in_int8(model, batch, int8=None, edit=lambda calibration: calibration):
    int8 = int8 or Int8Format()
    graph = export_float(model.eval(), batch(2), ExportSpec(int8=int8))
    layers = quantizable_layers(graph)
    return ModelFile(
        serialise(quantize_graph(graph, layers, edit(calibrate(graph, layers, batch(256), 1, int8)), int8))
    )


def error(file, model, inputs):
    return distance(Session(file).predict(inputs)[0], model(inputs))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.rnn = nn.Embedding(400, 32), kind(32, 48, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.rnn(self.table(ids))[0]


class Tied(nn.Module):
    def __init__(self, pooled):
        super().__init__()
        self.head, self.table, self.pooled = nn.Linear(64, 400, bias=False), nn.Embedding(400, 64), pooled
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).mean(1) if self.pooled else self.table(ids))


class Functional(nn.Module):
    """Its products are no modules; the first is GPT-2's Conv1D."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(400, 32)
        self.first, self.bias, self.left = (nn.Parameter(torch.randn(size)) for size in ((32, 256), 256, (64, 6)))

    def forward(self, ids):
        rows = torch.addmm(self.bias, self.table(ids).view(-1, 32), self.first)
        return self.left @ rows.view(ids.shape[0], 6, 256)


WEIGHTS = {
    "lstm": (lambda: Recurrent(nn.LSTM), ["table", "rnn"], "DynamicQuantizeLSTM"),
    "gru": (lambda: Recurrent(nn.GRU), ["table", "rnn"], "GRU"),
    "bag": (lambda: nn.Sequential(nn.EmbeddingBag(400, 64)), ["0"], "Loop"),
    "tied": (lambda: Tied(False), ["table", "head"], "DynamicQuantizeMatMul"),
    "tied and pooled": (lambda: Tied(True), ["table", "head"], "MatMulIntegerToFloat"),
    "functional": (Functional, ["table", "first", "left"], "DynamicQuantizeMatMul"),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_every_kind_of_weight_is_named_and_stored_once_in_int8(name, tmp_path):
    build, names, kernel = WEIGHTS[name]
    model = build().eval()
    graph, count = export_float(model, tokens(2)), sum(parameter.numel() for parameter in model.parameters())
    assert list(quantizable_layers(graph)) == names
    assert len(serialise(graph)) < 1.1 * 4 * count
    file = in_int8(model, tokens)
    onnx.checker.check_model(file.read())
    assert file.size_bytes < 1.4 * count
    assert kernel in kernels_of(file.read(), tmp_path)
    assert error(file, model, tokens(9)) < 0.03


def test_dynamic_int8_answers_each_example_alone_on_any_number_of_threads():
    file, runtime, batch = in_int8(Tied(False).eval(), tokens), runtime_of(TargetConfig()), tokens(9)
    alone = torch.cat([Session(file).predict(row[None])[0] for row in batch])
    for threads in (1, 3):
        assert torch.equal(runtime.open(file, threads).predict(batch)[0], alone)


@pytest.mark.parametrize("seed", range(12))
def test_any_transposed_convolution_runs_as_an_int8_convolution(seed, tmp_path):
    random = np.random.default_rng(seed)
    kernel, stride = random.integers(1, 6, 2).tolist(), int(random.integers(1, 4))
    settings = random.integers(0, 3, 2).tolist(), random.integers(0, stride, 2).tolist()
    middle = nn.ReLU() if seed % 2 else nn.Identity()
    model = nn.Sequential(nn.ConvTranspose2d(3, 8, kernel, stride, *settings), middle, nn.Conv2d(8, 4, 1))
    file = in_int8(model, images)
    assert kernels_of(file.read(), tmp_path)["QLinearConv"] == 2
    assert error(file, model, images(9, 9)) < 0.04


def test_what_stays_float_is_listed_with_its_reason():
    class Mixed(Recurrent):
        def __init__(self):
            super().__init__(nn.GRU)
            self.places, self.head = nn.Parameter(torch.randn(6, 1000)), nn.Linear(6, 1000)

        def forward(self, ids):
            x = super().forward(ids)
            return self.head(x @ x.transpose(1, 2)) + self.places

    reasons = left_float(export_float(Mixed().eval(), tokens(2)), {"table", "rnn"}, Int8Format())
    wanted = {"rnn": "stored in int8", "matmul": "two activations", "head": "policy", "places": "24 kB"}
    assert all(words in reasons.pop(name) for name, words in wanted.items())
    assert ["biases" in name for name in reasons] == [True]


@pytest.mark.parametrize("shape", [(16,), (5, 16)])
def test_columns_in_their_own_units_are_equalised(shape):
    units, model = torch.logspace(-2, 4, 16), nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    model[0].weight.data /= units
    # A table's columns may also lie far from zero, as years do.
    offset = 300 * units * (len(shape) == 1)
    model[0].bias.data -= model[0].weight.data @ offset

    def rows(count):
        return torch.randn(count, *shape) * units + offset

    assert error(in_int8(model, rows), model, rows(64)) < 0.04


class Uneven(nn.Module):
    """A mobile block whose channels differ a hundredfold, which the next layer undoes."""

    def __init__(self, activation):
        super().__init__()
        self.grow, self.each, self.shrink = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1)
        self.gate, self.activation = nn.Conv2d(16, 16, 1), activation
        sizes = torch.logspace(-1, 1.5, 16)
        self.grow.weight.data *= sizes[:, None, None, None]
        self.grow.bias.data *= sizes
        self.each.weight.data /= sizes.clamp_max(6 if isinstance(activation, nn.ReLU6) else 100)[:, None, None, None]
        self.shrink.bias.data.zero_()

    def forward(self, x):
        x = self.each(self.activation(self.grow(x)))
        return self.shrink(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid())


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.Hardswish()], ids=str)
def test_uneven_channels_survive_any_activation(activation):
    model = Uneven(activation)
    assert error(in_int8(model, images), model, images(32, 9)) < 0.03


def test_bias_correction_removes_the_shift_that_rounded_weights_cause():
    model = nn.Sequential(nn.Linear(256, 64))

    def rows(count):
        return 1 + 0.3 * torch.randn(count, 256)

    def shift(file):
        inputs = rows(512)
        return (Session(file).predict(inputs)[0] - model(inputs)).mean(0).norm()

    plain = in_int8(model, rows, edit=lambda found: Calibration(found.ranges, found.channel_scales))
    assert shift(in_int8(model, rows)) < shift(plain) / 3


def test_a_rare_outlier_is_clipped_where_that_lessens_the_error():
    inputs = torch.randn(256, 3, 64, 64)
    inputs[0, 0, 0, 0] = 40
    graph = export_float(nn.Sequential(nn.Conv2d(3, 4, 1)).eval(), inputs[:1])
    calibration = calibrate(graph, ["0"], inputs, coded=["0"])
    low, high = calibration.ranges["input"]
    assert -6 < low < -3
    assert 3 < high < 35


def test_nan_in_padding_spoils_no_range():
    class Padded(nn.Sequential):
        def forward(self, x):
            real = x[..., :1] > -1
            return super().forward(torch.where(real, x, torch.nan)).masked_fill(~real, 0)

    def sequences(count):
        return torch.randn(count, 6, 8)

    model = Padded(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    assert error(in_int8(model, sequences), model, sequences(9)) < 0.03


def test_upsampling_and_splitting_stay_in_int8(tmp_path):
    class Neck(nn.Sequential):
        def forward(self, x):
            left, right = F.interpolate(self[0](x), scale_factor=2).split(4, 1)
            return self[1](left + right)

    model = Neck(nn.Conv2d(3, 8, 1), nn.Conv2d(4, 4, 1))
    file = in_int8(model, images)
    assert kernels_of(file.read(), tmp_path)["QuantizeLinear"] == 1
    assert error(file, model, images(9, 9)) < 0.04


@pytest.mark.parametrize(
    ("keys", "largest"),
    [
        ({"command": "time-it"}, 64),
        ({"runtime": "openvino", "resource": "edge"}, 64),
        ({"runtime": "litert"}, 127),
        ({"weight_bits": 8}, 127),
        ({"runtime": "litert", "weight_bits": 7}, 64),
    ],
)
def test_weights_get_all_eight_bits_where_sums_cannot_saturate_or_the_user_asks(keys, largest):
    file = in_int8(nn.Sequential(nn.Conv2d(3, 8, 3)), images, runtime_of(TargetConfig(**keys)).int8_format)
    arrays = map(onnx.numpy_helper.to_array, onnx.load_from_string(file.read()).graph.initializer)
    assert max(np.abs(array).max() for array in arrays if array.dtype == np.int8) == largest


def test_openvino_gets_calibrated_ranges_over_sequences():
    runtime, model = runtime_of(TargetConfig(runtime="openvino")), Functional()
    file = in_int8(model, tokens, runtime.int8_format)
    assert "DynamicQuantizeLinear" not in {node.op_type for node in onnx.load_from_string(file.read()).graph.node}
    assert distance(runtime.open(file).predict(tokens(9))[0], model(tokens(9))) < 0.03


def test_openvino_runs_every_layer_of_a_classifier_in_int8_at_a_fixed_length():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.each, self.pooled = nn.Embedding(400, 32), nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, ids):
            return self.pooled(self.each(self.table(ids)).tanh().mean(1))

    runtime = runtime_of(TargetConfig(runtime="openvino"))
    request = runtime.open(in_int8(Classifier(), tokens, runtime.int8_format), 1, tokens(1))._request
    nodes = request.get_compiled_model().get_runtime_model().get_ordered_ops()
    layers = [node for node in nodes if "FullyConnected" in node.get_rt_info()["layerType"].astype(str)]
    assert [layer.input(0).get_element_type().get_type_name() for layer in layers] == ["u8", "u8"]


@pytest.mark.parametrize("token", [0, -1])
def test_the_last_layers_compute_only_the_token_that_is_read(token):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(400, 32), nn.LayerNorm(32)
            self.feed = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

        def forward(self, ids):
            x = self.table(ids).cumsum(1)
            return self.norm(x + self.feed(x))[:, token]

    model = Classifier()
    file = in_int8(model, tokens)
    assert error(file, model, tokens(9)) < 0.03
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(file.read())).graph
    products = {node.output[0] for node in graph.node if node.op_type == "MatMulInteger"}
    assert [each.type.tensor_type.shape.dim[1].dim_value for each in graph.value_info if each.name in products] == [
        1,
        1,
    ]


def test_the_shift_that_rounding_gives_silu_is_corrected():
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.SiLU(), nn.Conv2d(32, 8, 1))
    # Most channels lie in SiLU's dip, which is about one step deep.
    model[0].weight.data[1:] *= 0.05
    model[0].bias.data[1:] = torch.linspace(-3, -0.5, 31)
    model[0].weight.data[0] *= 30
    model[2].weight.data[:, 0] = 0
    graph, inputs = export_float(model.eval(), images(1)), images(64, 9)
    found = calibrate(graph, ["0", "2"], images(256), coded=["2"])

    def shift(calibration):
        file = serialise(quantize_graph(graph, ["0", "2"], calibration))
        return (Session(file).predict(inputs)[0] - model(inputs)).mean((0, 2, 3)).norm()

    assert shift(found) < shift(Calibration(found.ranges, found.channel_scales, found.channel_means)) / 3
