"""A user's task beside a GPU, for which fake tensors stand in: they refuse mixed devices as real ones do."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import automc
from automc.tasks._custom import Custom, _FileModule


class Weighted(automc.Task):
    def __init__(self):
        self.weights = torch.ones(3)

    def loss(self, outputs, targets):
        return F.mse_loss(outputs * self.weights, targets)

    divergence = score = loss


def test_a_loss_may_hold_tensors_on_the_cpu():
    task = Custom(custom := Weighted(), 2)
    task.setup(nn.Identity(), torch.ones(2, 3))
    with FakeTensorMode():
        custom.weights, outputs = torch.ones(3), torch.ones(2, 3, device="meta")
        assert task.loss([outputs], outputs).device == task.divergence([outputs], [outputs]).device == outputs.device


def test_the_file_answers_on_the_device_of_its_inputs():
    seen = []
    model = _FileModule(lambda inputs: seen.append(inputs[0].device.type) or inputs[0])
    with FakeTensorMode():
        assert (model(torch.ones(2, device="meta")).device.type, seen) == ("meta", ["cpu"])
