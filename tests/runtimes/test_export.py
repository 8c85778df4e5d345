"""The float graph: what is folded away, and that the rest is still the model at every size."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.core import ExportSpec
from automc.runtimes import Session, export_float, quantizable_layers, serialise
from tests.nets import images
from tests.runtimes.files import float_file


def operators(file):
    return Counter(node.op_type for node in onnx.load_from_string(file.read()).graph.node)


def assert_agrees(file, model, inputs):
    torch.testing.assert_close(Session(file).predict(inputs)[0], model(inputs), atol=1e-4, rtol=1e-4)


class SamePadding(nn.Conv2d):
    """As TensorFlow pads, from the input's size."""

    def forward(self, x):
        high, wide = (((side + 1) // 2 - 1) * 2 + 3 - side for side in x.shape[2:])
        return super().forward(F.pad(x, (wide // 2, wide - wide // 2, high // 2, high - high // 2)))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.mix = nn.Parameter(torch.randn(1, 1, 8)), nn.Linear(8, 24)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        batch, length, width = x.shape
        query, key, value = self.mix(x).reshape(batch, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(batch, length, -1)


def test_padding_that_is_computed_from_sizes_becomes_the_convolutions_own():
    model = nn.Sequential(SamePadding(3, 4, 3, 2), nn.BatchNorm2d(4), SamePadding(4, 4, 3, 2)).eval()
    model[1].running_mean += 1
    file = float_file(model, images(1))
    assert operators(file) == {"Conv": 2}
    assert_agrees(file, model, images(5))
    assert_agrees(float_file(model, images(1), ExportSpec(free_axes=((0, 2), (0, 3)))), model, torch.randn(2, 3, 11, 6))


@pytest.mark.parametrize("free_axes", [(), ((0, 1),)])
def test_no_shape_is_read_from_a_layers_result(free_axes):
    model = Attending().eval()
    graph = export_float(model, torch.randn(1, 5, 8), ExportSpec(free_axes=free_axes))
    assert_agrees(serialise(graph), model, torch.randn(3, 9 if free_axes else 5, 8))
    if not free_axes:
        assert {node.input[0] for node in graph.nodes if node.op_type == "Shape"} == {"input"}
        assert all(node.input[1] in graph.constants for node in graph.nodes if node.op_type == "Reshape")


STEPS = [
    lambda x: x.reshape(x.shape[0], -1, x.shape[2]),
    lambda x: x.reshape(x.shape[0] * x.shape[1], -1).relu().reshape(x.shape),
    lambda x: x.transpose(1, 2),
    lambda x: torch.cat([x, x[:, : x.shape[1] // 2 + 1]], 1),
    lambda x: x + torch.zeros_like(x),
    lambda x: x[:, :1] + torch.zeros_like(x),
    lambda x: x.mean(1, keepdim=True).expand(-1, x.shape[2], -1),
    lambda x: x + torch.arange(x.shape[1])[:, None],
    lambda x: x * 1 / x.shape[1],
    lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4)),
    lambda x: x.repeat(1, 2, 1).view(x.shape[0], x.shape[1], -1),
    lambda x: x.sum(2, keepdim=True).squeeze(2)[..., None] * x,
    lambda x: F.interpolate(x, size=x.shape[2] + 1),
]


@pytest.mark.parametrize("seed", range(20))
def test_folding_keeps_any_chain_of_shape_arithmetic_right_at_other_sizes(seed):
    class Chain(nn.Module):
        def forward(self, x):
            for step in np.random.default_rng(seed).choice(STEPS, 5):
                x = step(x)
            return x

    file = float_file(Chain(), torch.randn(1, 4, 6), ExportSpec(free_axes=((0, 1),) if seed % 2 else ()))
    onnx.checker.check_model(file.read(), full_check=True)
    for batch, length in ((1, 4), (4, 7), (6, 2)):
        assert_agrees(file, Chain(), torch.randn(batch, length if seed % 2 else 4, 6))


def test_a_graph_holds_the_models_weights_and_no_copy():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    constants = export_float(model, torch.randn(1, 3, 8)).constants.values()
    weights = [parameter.detach().numpy() for parameter in model.parameters()]
    assert all(any(np.shares_memory(weight, constant) for constant in constants) for weight in weights)


def test_layers_with_equal_weights_keep_their_own_names():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()
    model[2].load_state_dict(model[0].state_dict())
    assert list(quantizable_layers(export_float(model, torch.randn(1, 4)))) == ["0", "2"]
