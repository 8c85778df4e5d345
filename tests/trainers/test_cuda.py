"""Training on a GPU, where CUDA graphs must give what launching each kernel gives."""

import random
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from automc.core import LayerPolicy, Scheme
from automc.engine.trial._fine_tune import _OnDevice
from automc.graph import analyse, apply_plan
from automc.policies.methods import hooks_for_training
from automc.policies.quantization import Quantizer, attach
from automc.tasks import TASKS, relative_error
from automc.tasks._task import call_on_any_device
from automc.trainers import Distillation, Teacher, TrainLimits, choose_autocast_dtype, train
from automc.trainers._cuda_graphs import CudaGraph, capture_if_static
from automc.trainers._optimizers import Muon
from tests import nets
from tests.nets import images
from tests.trainers.test_loop import RECIPE, split_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def replays(monkeypatch):
    """Holds the graph of each replay. Kernels are exact and repeatable meanwhile."""
    found, replay = [], CudaGraph.__call__
    monkeypatch.setattr(CudaGraph, "__call__", lambda self, given: found.append(self) or replay(self, given))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield found


@pytest.mark.parametrize(
    ("changes", "bits"),
    [
        ({}, 32),
        ({"half": torch.bfloat16}, 32),
        ({"half": torch.float16}, 32),
        ({"optimizer": "muon", "frozen_norms": False}, 4),
    ],
)
def test_a_captured_step_distils_a_pruned_model_as_a_launched_one_does(changes, bits, replays):
    torch.manual_seed(0)
    original, split = nets.ResNet().eval(), split_of(128, ("crop", "flip"))
    structure = analyse(original, images(2))
    plan = structure.plan({"stem.0": np.arange(12), "late.0.b.0": np.arange(3, 19)}, ())
    kept = {module: feature.kept(plan) for module, feature in structure.features.items()}
    teacher = Teacher(_OnDevice(original, structure.features, "cuda"), split, 0, len(kept))
    recipe = replace(RECIPE, optimizer="sgd", lr=1e-4, distillation=Distillation(4, kept), frozen_norms=True)
    start = apply_plan(original, plan)
    if bits != 32:
        quantizer = Quantizer(start.stem[0].weight, LayerPolicy(12, bits, 8), Scheme())
        quantizer.fit(start.stem[0].weight)
        attach(start, {"stem.0": quantizer})

    def change(is_static):
        student, task = deepcopy(start), TASKS["classification"]()
        task.has_static_loss = is_static
        own = replace(recipe, hooks=hooks_for_training(student), **changes)
        # One chunk, since where mixup ends would depend on the thread that makes the next.
        list(train(student, split, task, teacher, own, TrainLimits(1e9, 12 * 32, start=128)))
        return [after - start.state_dict()[name] for name, after in student.state_dict().items()]

    launched, without = change(False), len(replays)
    for ours, theirs in zip(change(True), launched, strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=1e-3)
    assert len(replays) == 2 * without + 12
    assert max(each.abs().max() for each in launched) > 1e-5


@pytest.mark.parametrize("name", ["steps", "mean"])
def test_a_model_that_counts_its_steps_or_replaces_a_buffer_is_not_captured(name):
    model, ones = nn.Identity(), torch.ones(4, device="cuda")
    model.steps, model.mean = 0, nn.Buffer(ones.clone())
    assert capture_if_static(lambda x: model.mean.add_(x), ones, model)
    assert capture_if_static(lambda x: setattr(model, name, getattr(model, name) + 1) or -x, ones, model) is None


@pytest.mark.parametrize("function", [lambda x: (x + torch.ones(4), x), lambda x: (x + 1, torch.ones(4))])
def test_a_users_function_may_read_or_give_tensors_on_the_cpu(function):
    ones = torch.ones(4, device="cuda")
    assert torch.equal(torch.sub(*call_on_any_device(function, ones.device, ones)), ones)


def test_inputs_that_need_all_their_digits_train_in_float32():
    torch.manual_seed(0)
    model, noise = nn.Sequential(nn.Linear(2, 1, bias=False)), torch.randn(32, 2)
    model[0].weight.data = torch.tensor([[1.0, -1.0]])
    assert choose_autocast_dtype(model, noise, "cuda") is not None
    model.register_forward_hook(lambda _, __, output: (output.argmax(1), output))
    assert choose_autocast_dtype(model, noise, "cuda") is not None
    assert choose_autocast_dtype(model, 2000 + noise, "cuda") is None


def test_muon_takes_the_steps_that_it_takes_on_a_cpu_even_where_a_layer_is_skipped(replays):
    shapes = [(8, 3, 3, 3), (40, 8), *[(16, 16, 3, 3)] * 9]

    def change(device):
        draws = torch.Generator().manual_seed(0)
        starts = [torch.randn(shape, generator=draws) for shape in shapes]
        weights = [nn.Parameter(each.clone().to(device)) for each in starts]
        optimizer = Muon(weights, 0.01, 0.1)
        if device == "cuda":
            optimizer.capture()
        for step in range(6):
            for weight in weights:
                weight.grad = torch.randn(weight.shape, generator=draws).to(device)
            if step == 3:
                weights[1].grad = None
            optimizer.step()
        return [weight.detach().cpu() - start for weight, start in zip(weights, starts, strict=True)]

    assert relative_error(change("cuda"), change("cpu")) < 1e-6
    assert len(replays) == 5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.sum() > 0 else x,
        lambda x: x[x > 0].sum(),
        lambda x: x + torch.ones(4).cuda(),
        lambda x: x * random.random(),
        lambda x: x * np.random.rand(),
        lambda x: x * float(torch.rand(())),
        lambda x: torch.cuda.synchronize() or x,
    ],
)
def test_what_a_graph_would_freeze_is_not_captured_and_leaves_the_gpu_usable(function):
    ones = torch.ones(4, device="cuda")
    assert capture_if_static(function, ones, nn.Identity()) is None
    assert torch.rand(4, device="cuda").sum() > 0
    noisy = capture_if_static(lambda x: x + torch.rand_like(x), ones, nn.Identity())
    first = noisy(3 * ones).clone()
    assert (first >= 3).all()
    assert not torch.equal(first, noisy(3 * ones))
    assert not noisy.takes(ones[:2])
