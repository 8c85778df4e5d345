"""The writer of .tflite files, against PyTorch."""

import runpy
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import nn

from automc.config import TargetConfig
from automc.core import ExportSpec, InputError
from automc.runtimes import Session, runtime_of
from tests import nets
from tests.nets import built, images
from tests.runtimes.files import distance, file_of, float_file

LITERT = runtime_of(TargetConfig(runtime="litert", batch_size=2))


def tflite_of(file):
    return LITERT.shipped(file).read()


class Between(nn.Module):
    """A step, between two convolutions if it keeps to images."""

    def __init__(self, step):
        super().__init__()
        self.first, self.step = nn.Conv2d(3, 8, 1), step
        shape = step(torch.rand(2, 8, 8, 8)).shape
        self.last = nn.Conv2d(shape[1], 4, 1) if len(shape) == 4 else nn.Linear(shape[-1], 4)

    def forward(self, x):
        return self.last(self.step(self.first(x)))


STEPS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(8, 8, (3, 2), (2, 1), (1, 0)), nn.Conv2d(8, 16, 3, padding=2, dilation=2, groups=8)
    ),
    "transposed": lambda: nn.ConvTranspose2d(8, 4, 4, 2, 1),
    "max pools": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True)),
    "averages": lambda: nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AvgPool2d(3, 2, 1)),
    "activations": lambda: nn.Sequential(nn.LeakyReLU(0.2), nn.Hardswish(), nn.PReLU(8), nn.ELU(), nn.Hardtanh()),
    "normalisations": lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm2d(8), nn.LayerNorm([8, 8]), nn.GELU("tanh")),
    "resizing": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample((9, 20), mode="bilinear")),
    "softmax": lambda: lambda x: x.softmax(1) + x.softmax(2),
    "slices": lambda: lambda x: torch.cat([x[:, 1::2, 2:5, :3], x[:, :, 1:7:2, ::3]], 1),
    "padding": lambda: lambda x: F.pad(F.pad(x, (1, 0, 0, 2, 1, 1)), (0, 1), value=0.5),
    "gathering": lambda: lambda x: x[:, [3, 0, 5]][:, :, 1],
    "products": lambda: lambda x: x.flatten(2) @ x.flatten(2).transpose(1, 2) / 64,
    "reductions": lambda: lambda x: (x.amax(1) - x.sum(3)).abs().exp().log() + x.mean((2, 3))[:, None],
}


@pytest.mark.parametrize("name", STEPS)
def test_an_operator_computes_what_pytorch_does(name):
    torch.manual_seed(0)
    model, inputs = Between(STEPS[name]()).eval(), images(5, 9)
    floats, int8 = file_of(model, ()), file_of(model, None)
    assert distance(LITERT.open(floats).predict(inputs)[0], model(inputs)) < 1e-5
    assert distance(LITERT.open(int8).predict(inputs)[0], Session(int8).predict(inputs)[0]) < 0.02


@pytest.mark.parametrize("opset", [13, 20])
def test_other_opsets(opset):
    for model in (built(nets.Tokens), built(nets.PaddedShortcut)):
        assert distance(LITERT.open(file_of(model, opset=opset)).predict(images(4))[0], model(images(4))) < 0.06


def layers_of(tflite):
    """Counts the layers by their operator and the types of their input and weight."""
    interpreter = Interpreter(model_content=tflite)
    interpreter.allocate_tensors()
    types = {tensor["index"]: tensor["dtype"].__name__ for tensor in interpreter.get_tensor_details()}
    operators = interpreter._get_ops_details()
    # XNNPACK takes the graph in one piece, from the file's input to its output.
    (delegate,) = (each for each in operators if each["op_name"] == "DELEGATE")
    assert interpreter.get_input_details()[0]["index"] in delegate["inputs"]
    assert interpreter.get_output_details()[0]["index"] in delegate["outputs"]
    layers = [each for each in operators if each["op_name"] in ("CONV_2D", "FULLY_CONNECTED", "ADD")]
    return Counter((each["op_name"], *(types[index] for index in each["inputs"][:2])) for each in layers)


def test_int8_layers_run_in_int8_under_xnnpack():
    assert layers_of(tflite_of(file_of(built(nets.ResNet)))) == {
        ("CONV_2D", "int8", "int8"): 8,
        ("ADD", "int8", "int8"): 3,
        ("FULLY_CONNECTED", "float32", "int8"): 1,
    }
    assert layers_of(tflite_of(file_of(built(nets.Tokens))))["FULLY_CONNECTED", "float32", "int8"] == 3


def test_resnet20_has_nothing_outside_xnnpack(shared):
    model = runpy.run_path(str(shared / "models/cifar_resnet.py"))["CifarResNet"]().eval()
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Conv2d)]
    assert layers_of(tflite_of(file_of(model, ())))["CONV_2D", "float32", "float32"] == 19
    assert layers_of(tflite_of(file_of(model, layers)))["ADD", "int8", "int8"] == 9


def test_the_file_has_a_signature_and_aligned_weights():
    model = built(nets.Gated)
    tflite = tflite_of(file_of(model, ()))
    found = Interpreter(model_content=tflite).get_signature_runner()(input=images(2).numpy())
    assert distance(torch.from_numpy(found["output"]), model(images(2))) < 1e-5
    parsed, start = schema.Model.GetRootAs(tflite), np.frombuffer(tflite, np.uint8).ctypes.data
    offsets = [parsed.Buffers(at).DataAsNumpy().ctypes.data - start for at in range(1, parsed.BuffersLength())]
    assert {offset % 16 for offset in offsets} == {0}


@pytest.mark.parametrize(
    ("model", "form", "cause"),
    [
        (nets.Recurrent(), ExportSpec(), "LSTM"),
        (nn.ReflectionPad2d(1), ExportSpec(), "Pad that reflects"),
        (nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 2, 3)), ExportSpec(), "Conv in other than two dimensions"),
        (nn.ReLU(), ExportSpec(free_axes=((0, 2),)), "fixed shape"),
    ],
)
def test_anything_else_is_refused_by_name(model, form, cause):
    with pytest.raises(InputError, match=cause):
        tflite_of(float_file(model.eval(), images(1), form))
