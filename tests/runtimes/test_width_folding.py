"""Narrow int8 convolutions that take neighbouring pixels as channels: the same results, in the same layout."""

import random

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from automc.config import TargetConfig
from automc.core import ExportSpec, Int8Format, Kernel, ModelFile
from automc.runtimes import (
    LatencyTimer,
    Session,
    calibrate,
    export_float,
    quantizable_layers,
    quantize_graph,
    runtime_of,
    serialise,
)
from automc.runtimes.backends import _onnxruntime
from automc.runtimes.quantize import _width_folding
from tests import nets
from tests.runtimes.files import distance, kernels_of

PLAIN, FOLDED = Int8Format(tuned=True), Int8Format(tuned=True, width_folding=True)


def both_files(model, inputs, spec=None):
    graph = export_float(model.eval(), inputs[:1], spec or ExportSpec())
    layers = quantizable_layers(graph)
    calibration = calibrate(graph, layers, inputs, 1, PLAIN)
    return [serialise(quantize_graph(graph, layers, calibration, int8)) for int8 in (PLAIN, FOLDED)]


def answers(files, inputs):
    return [Session(file).predict(inputs)[0] for file in files]


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(16, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, padding=1))
        self.wide = nn.Sequential(nn.Conv2d(16, 64, 3, 2, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))

    def forward(self, x):
        x = self.stem(x)
        return self.wide((x + self.branch(x)).relu()).mean((2, 3))


@pytest.mark.parametrize("seed", range(40))
def test_any_folding_of_any_convolution_gives_the_same_integers(seed, monkeypatch):
    draw, chosen = random.Random(seed), []
    torch.manual_seed(seed)

    def any_form(weight, _height, width, strides, pads):
        output_width = (width + pads[1] + pads[3] - weight[3]) // strides[1] + 1
        chosen.append(draw.choice(list(_width_folding._foldings(weight[3], width, output_width, strides, pads))))
        return chosen[-1]

    monkeypatch.setattr(_width_folding, "_fastest", any_form)
    kernel, stride = (draw.randint(1, 3), draw.randint(1, 7)), (draw.randint(1, 2), draw.randint(1, 4))
    # The right padding is chosen so that the output's width has the divisors that folding needs.
    width, left = 8 * stride[1], draw.randrange(kernel[1])
    right = max(kernel[1] - stride[1] - left, 0)
    left = min(left, kernel[1] - 1 - right)
    layer = nn.Conv2d(draw.randint(1, 9), draw.randint(1, 20), kernel, stride, bias=draw.random() < 0.7)
    inputs = torch.randn(3, layer.in_channels, 5, width) + 1
    plain, folded = answers(both_files(nn.Sequential(nn.ZeroPad2d((left, right, 1, 0)), layer), inputs), inputs)
    assert len(chosen) == 1 and torch.equal(plain, folded)


@pytest.mark.parametrize("opset", [13, 18])
def test_narrow_layers_are_folded_with_no_more_transposes_and_no_more_weights(opset, tmp_path):
    torch.manual_seed(0)
    inputs = torch.randn(5, 3, 32, 32)
    files = both_files(Narrow(), inputs, ExportSpec(opset=opset))
    onnx.checker.check_model(files[1], full_check=True)
    assert torch.equal(*answers(files, inputs))
    plain, folded = (kernels_of(file, tmp_path) for file in files)
    # The stem regroups its input and its output, the branch its two outputs, and the wide layers nothing.
    assert folded - plain == {"Reshape": 4} and plain - folded == {"Gather": 1}
    assert len(files[1]) < len(files[0]) + 1500


def test_an_image_of_free_or_odd_width_is_not_folded():
    free = both_files(Narrow(), torch.randn(2, 3, 32, 32), ExportSpec(free_axes=((0, 2), (0, 3))))
    odd = both_files(Narrow(), torch.randn(2, 3, 32, 31))
    assert free[0] == free[1] and odd[0] == odd[1]


@pytest.mark.parametrize("pool", [nn.MaxPool2d, nn.AvgPool2d])
@pytest.mark.parametrize(("width", "is_folded"), [(61, False), (63, True)])
def test_folding_goes_by_the_width_that_pooling_with_ceil_mode_really_gives(pool, width, is_folded):
    inputs = torch.randn(2, 3, 63, width)
    files = both_files(nn.Sequential(pool(2, 2, 1, ceil_mode=True), Narrow().stem), inputs)
    assert torch.equal(*answers(files, inputs)) and (files[0] != files[1]) == is_folded


def test_a_folded_file_takes_an_empty_batch():
    inputs = torch.randn(2, 3, 32, 32)
    session = onnxruntime.InferenceSession(both_files(Narrow().stem, inputs)[1])
    assert session.run(None, {session.get_inputs()[0].name: inputs[:0].numpy()})[0].shape == (0, 16, 32, 32)


@pytest.mark.parametrize("kind", [nets.ResNet, nets.Gated])
def test_folding_leaves_a_models_answers_as_they_were(kind):
    inputs = torch.randn(9, 3, 32, 32)
    files = both_files(nets.built(kind), inputs)
    assert files[0] != files[1] and torch.equal(*answers(files, inputs))


@pytest.mark.parametrize("name", ["openvino", "litert"])
def test_other_runtimes_run_a_folded_file(name):
    torch.manual_seed(0)
    model, inputs = Narrow(), torch.randn(5, 3, 32, 32)
    runner = runtime_of(TargetConfig(runtime=name)).open(ModelFile(both_files(model, inputs)[1]))
    assert distance(runner.predict(inputs)[0], model(inputs)) < 0.03


@pytest.mark.parametrize(
    ("keys", "flags", "folds"),
    [
        ({}, "avx2, avx512f, avx512_vnni", True),
        ({}, "avx2, avx_vnni", False),
        ({"command": "time-it"}, "avx512_vnni", False),
        ({"resource": "edge", "width_folding": True}, "avx2", True),
        ({"width_folding": False}, "avx512_vnni", False),
        ({"runtime": "CPUExecutionProvider"}, "avx512_vnni", True),
        ({"runtime": "XnnpackExecutionProvider", "width_folding": True}, "avx512_vnni", False),
        ({"runtime": "openvino"}, "avx512_vnni", False),
    ],
)
def test_files_are_folded_where_they_are_timed_on_avx512_vnni_or_the_user_asks(keys, flags, folds, monkeypatch):
    monkeypatch.setattr(_onnxruntime, "processor", lambda: f"A CPU ({flags})")
    assert runtime_of(TargetConfig(**keys)).int8_format.width_folding is folds


def test_the_latency_table_times_a_layer_in_the_form_that_it_will_have(monkeypatch):
    written, write = [], _width_folding._write_folded
    monkeypatch.setattr(_width_folding, "_write_folded", lambda *given: written.append(write(*given)))
    kernel = Kernel(16, 8, 1, (3, 3), (1, 1), (32, 32), int8=True)
    for folds in (False, True):
        (time,) = LatencyTimer(TargetConfig(width_folding=folds)).kernels([kernel])
        assert time.work > 0 and len(written) == folds
