import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from automc.config import TargetConfig
from automc.core import ExportSpec, Kernel, ModelFile
from automc.graph import analyse, apply_plan
from automc.runtimes import LatencyTimer, Session, calibrate, export_float, quantize_graph, serialise
from tests import nets
from tests.nets import NETS, built, images
from tests.runtimes.files import file_of, float_file, kernels_of


@torch.no_grad()
def error(file, model):
    wanted = model(images(37, 9))
    return (Session(file).predict(images(37, 9))[0] - wanted).norm() / wanted.norm()


@pytest.mark.parametrize("kind", NETS)
def test_any_mix_of_int8_and_float_is_a_valid_and_faithful_file(kind, tmp_path):
    model = built(kind)
    layers = analyse(model, images(2)).layers
    assert error(file_of(model, ()), model) < 1e-5
    random = np.random.default_rng(0)
    for chosen in [list(layers), *([name for name in layers if random.random() < 0.5] for _ in range(3))]:
        file = file_of(model, chosen)
        onnx.checker.check_model(onnx.load_from_string(file.read()), full_check=True)
        assert error(file, model) < 0.06
        kernels = kernels_of(file.read(), tmp_path)
        integer = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")
        projections = kind is nets.PaddedShortcut and "Pad" not in kernels
        assert sum(kernels[name] for name in integer) == len(chosen) + projections


@pytest.mark.parametrize("kind", [nets.ResNet, nets.PaddedShortcut])
def test_nothing_is_left_in_float_between_int8_layers(kind, tmp_path):
    kernels = kernels_of(file_of(built(kind)).read(), tmp_path)
    assert kernels["QuantizeLinear"] == 1
    assert not kernels.keys() & {"DequantizeLinear", "Add", "Relu", "ReduceMean", "GlobalAveragePool"}


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (14, 7), (15, 8), (17, 8), (19, 9), (20, 9)])
def test_every_opset_gives_a_valid_file_with_the_same_int8_kernels(opset, ir_version, tmp_path):
    pooled = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(2), nn.Conv2d(8, 8, 1), nn.Hardswish()).eval()
    for model in (built(nets.PaddedShortcut), built(nets.Tokens), pooled):
        file = file_of(model, opset=opset)
        loaded = onnx.load_from_string(file.read())
        onnx.checker.check_model(loaded, full_check=True)
        assert [(each.domain, each.version) for each in loaded.opset_import] == [("", opset)]
        assert loaded.ir_version == ir_version
        assert error(file, model) < 0.06
        found, usual = (kernels_of(each.read(), tmp_path) for each in (file, file_of(model)))
        assert all(found[name] == count for name, count in usual.items() if name.startswith(("QL", "QG", "Dynamic")))


def test_arithmetic_after_the_last_layers_stays_float(tmp_path):
    class Decoding(nn.Module):
        def __init__(self):
            super().__init__()
            self.sizes, self.scores = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1)

        def forward(self, x):
            sizes = self.sizes(x)
            return torch.cat([sizes * sizes, self.scores(x).sigmoid()], 1).flatten(2)

    kernels = kernels_of(file_of(Decoding().eval()).read(), tmp_path)
    assert {name for name in kernels if name.startswith("QLinear")} == {"QLinearConv"}


def test_free_axes_take_any_length():
    model = built(nets.ResNet)
    file = serialise(export_float(model, images(1), ExportSpec(free_axes=((0, 2), (0, 3)))))
    larger = torch.randn(3, 3, 12, 20)
    torch.testing.assert_close(Session(file).predict(larger)[0], model(larger))


def test_a_narrow_padded_shortcut_becomes_a_convolution_with_the_very_same_result(tmp_path, monkeypatch):
    model = built(nets.PaddedShortcut)
    projected = file_of(model)
    monkeypatch.setattr("automc.runtimes.quantize._projection._MOST_WEIGHTS", 0)
    moved = file_of(model)
    assert ("Pad" in kernels_of(moved.read(), tmp_path), "Pad" in kernels_of(projected.read(), tmp_path)) == (
        True,
        False,
    )
    assert torch.equal(*(Session(file).predict(images(9, 9))[0] for file in (projected, moved)))


def test_sums_do_not_saturate_without_vnni():
    """Every product is as large as it can be, which overflows the 16-bit sums of full-range weights on AVX2."""
    model = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False)).eval()
    nn.init.ones_(model[0].weight)
    ones = torch.ones(2, 3, 8, 8)
    graph = export_float(model, ones)
    file = ModelFile(serialise(quantize_graph(graph, ["0"], calibrate(graph, ["0"], ones))))
    torch.testing.assert_close(Session(file).predict(ones)[0], torch.full((2, 16, 6, 6), 27.0), atol=0.2, rtol=0)
    weights = [numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(file.read()).graph.initializer]
    assert 2 * 255 * max(int(np.abs(array).max()) for array in weights if array.dtype == np.int8) < 2**15


def test_a_dead_channel_keeps_its_bias():
    model = nn.Sequential(nn.Conv2d(3, 8, 3)).eval()
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = 1e-12, 1.5
    assert Session(file_of(model)).predict(images(2))[0][:, 0].mean() == pytest.approx(1.5, abs=0.03)


@pytest.mark.parametrize("kind", [nets.InlineBranch, nets.Tokens])
def test_a_removed_block_leaves_nothing_in_the_file(kind):
    model = built(kind)
    structure = analyse(model, images(2))
    smaller = apply_plan(model, structure.plan({}, tuple(structure.blocks)))
    file = file_of(smaller, ())
    assert not {node.op_type for node in onnx.load_from_string(file.read()).graph.node} & {
        "Add",
        "ConstantOfShape",
        "Clip",
    }
    assert error(file, smaller) < 1e-5


def test_a_file_with_a_fixed_batch_predicts_any_number_of_examples():
    model = built(nets.ResNet)
    assert error(float_file(model, images(4), ExportSpec(free_batch=False)), model) < 1e-5


def test_timing_ranks_a_hundred_times_the_work_as_slower():
    file, timer = file_of(built(nets.ResNet), ()), LatencyTimer(TargetConfig())
    one, many = timer.in_turn([(file, images(1)), (file, images(100))], 0.1)
    assert 0 < one.ms < many.ms
    kernels = [Kernel(width, width, 1, (3, 3), (1, 1), (16, 16), int8) for int8 in (False, True) for width in (16, 160)]
    times = [time.work for time in timer.kernels(kernels)]
    assert times[0] < times[1]
    assert times[2] < times[3]


def test_a_bare_squeeze_does_not_cost_a_lone_example_its_batch_axis():
    class Squeezing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).squeeze()

    session = Session(serialise(export_float(Squeezing(3, 4, 8).eval(), images(2))))
    assert session.predict(images(17))[0].shape == (17, 4)
