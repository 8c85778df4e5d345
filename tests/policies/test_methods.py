"""One suite for every way of storing a layer."""

import copy
import pickle
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.core import Artifact, ExportSpec, LayerPolicy, Manifest, ModelFile, Policy, Scheme
from automc.data import Split
from automc.graph import analyse
from automc.models import save_weights
from automc.policies import Exporter, Pruner, convert, restore
from automc.policies.methods import hooks_for_training
from automc.policies.quantization._hooks import GradualSparsity
from automc.policies.quantization._quantizer import Quantizer
from automc.runtimes import Session
from automc.tasks import TASKS
from automc.trainers import Distillation, Recipe, TrainLimits, train
from tests import nets
from tests.nets import NETS, built, images
from tests.runtimes.files import kernels_of

METHODS = {
    **{f"{bits} bits": ((bits, 8, 0.0), Scheme()) for bits in (2, 3, 5, 7)},
    "4-bit activations": ((4, 4, 0.0), Scheme()),
    "float activations": ((4, 32, 0.0), Scheme()),
    "by tensor": ((8, 8, 0.0), Scheme(granularity="tensor")),
    "buckets": ((3, 8, 0.0), Scheme(granularity=20)),
    "codebook": ((2, 8, 0.0), Scheme(quantize="codebook")),
    "sparse int8": ((8, 8, 0.75), Scheme()),
    "sparse float": ((32, 32, 0.6), Scheme()),
    "2:4": ((8, 8, 0.5), Scheme(sparsity="2:4")),
    "all at once": ((4, 6, 0.5), Scheme("codebook", 16, "2:4")),
}
task = TASKS["classification"]()


def labels_of(inputs):
    return inputs.mean((2, 3)).argmax(1)


def applied(model, stored, scheme, will_train=False):
    structure = analyse(model, images(2))
    policy = Policy(layers={name: LayerPolicy(layer.outputs, *stored) for name, layer in structure.layers.items()})
    return Pruner(model, structure, images(128), scheme).apply(policy, {}, will_train=will_train).model, policy


def file_of(model, policy):
    exporter = Exporter(model, policy, images(1), ExportSpec())
    return exporter.file(exporter.calibrate(images(256)))


def fine_tune(model, examples):
    split = Split(images(1024).permute(0, 2, 3, 1).numpy().copy(), labels_of(images(1024)).numpy())
    recipe = Recipe("muon", 0.01, 0.0, 32, Distillation(4.0), 0, hooks=hooks_for_training(model), device=nets.DEVICE)
    list(train(model, split, task, None, recipe, TrainLimits(600, examples)))
    return model


@torch.no_grad()
def error(outputs, model, inputs):
    return float((outputs - model(inputs)).norm() / model(inputs).norm())


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    stages = [[nn.Conv2d(width, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()] for width in (3, 16)]
    return fine_tune(nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(64, 3)), 6400)


@pytest.mark.parametrize("method", METHODS)
def test_the_file_scores_what_training_simulated(trained, method):
    stored, scheme = METHODS[method]
    model, policy = applied(trained, stored, scheme, will_train=True)
    fine_tune(pickle.loads(pickle.dumps(model)), 32)  # As it travels to a Ray Train worker.
    model, inputs = fine_tune(model, 1280), images(20000, 9)
    with torch.no_grad():
        simulated = task.score([model(inputs)], labels_of(inputs))
    assert simulated > 60
    assert task.score(Session(file_of(model, policy)).predict(inputs), labels_of(inputs)) == pytest.approx(
        simulated, abs=0.3
    )

    bits, _, sparsity = stored
    weight = convert(model)[0][3].weight
    assert (weight == 0).float().mean() == pytest.approx(sparsity, abs=0.03)
    if scheme.sparsity == "2:4":
        assert (weight.movedim(1, -1).reshape(-1, 4) != 0).sum(1).max() == 2
    shared = {"channel": weight[0], "tensor": weight}.get(scheme.granularity, weight[0].flatten()[:16])
    assert len(shared[shared != 0].unique()) <= 2**bits

    saved = Artifact(ModelFile(b""), ModelFile(save_weights(model)), policy, Manifest(scheme=scheme))
    assert torch.equal(restore(trained, saved)(inputs[:64]), model(inputs[:64]))


@pytest.mark.parametrize("method", METHODS)
def test_storage_matches_the_policy_and_folds_into_int8_kernels(method, tmp_path):
    (bits, activation_bits, sparsity), scheme = METHODS[method]
    model = built(lambda: nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 3), nn.Flatten()))
    file = file_of(*applied(model, (bits, activation_bits, sparsity), scheme))
    onnx.checker.check_model(onnx.load_from_string(file), full_check=True)
    each = bits * (1 - sparsity) + bool(sparsity) + (16 / scheme.granularity if type(scheme.granularity) is int else 0)
    assert 0 < len(file) - (64 * 27 + 128 * 576) * each / 8 < 4000
    kernels = kernels_of(file, tmp_path)
    assert not kernels.keys() & {"BitShift", "CumSum", "Split", "Cast", "Mul"}
    # One Gather gives the RGB input its fourth channel.
    assert kernels["Gather"] == (kernels["QLinearConv"] > 0)
    assert kernels["QLinearConv"] == (0 if activation_bits == 32 else 2)


@pytest.mark.parametrize("kind", NETS)
def test_any_mix_of_formats_on_any_net_is_a_faithful_file(kind):
    model, random = built(kind), np.random.default_rng(0)
    structure = analyse(model, images(2))
    formats = [(32, 32, 0.0), (8, 8, 0.0), (2, 8, 0.0), (5, 32, 0.3), (32, 32, 0.5), (6, 7, 0.2), (8, 32, 0.0)]
    for scheme in (Scheme(), Scheme("codebook", 7)):
        layers = {
            name: LayerPolicy(layer.outputs, *formats[random.integers(len(formats))])
            for name, layer in structure.layers.items()
        }
        small = Pruner(model, structure, images(64), scheme).apply(Policy(layers=layers), {}).model
        outputs = Session(file_of(small, Policy(layers=layers))).predict(images(37, 9))[0]
        assert error(outputs, small, images(37, 9)) < 0.06


@pytest.mark.parametrize("clamp", [nn.ReLU6, nn.Hardsigmoid])
def test_a_small_packed_file_keeps_an_upper_clamp(clamp):
    model = built(lambda: nn.Sequential(nn.Conv2d(3, 32, 3), clamp(), nn.Conv2d(32, 8, 1)))
    with torch.no_grad():
        model[0].bias[::2] += 12
    small, policy = applied(model, (4, 8, 0.0), Scheme())
    assert error(Session(file_of(small, policy)).predict(images(9))[0], small, images(9)) < 0.02


@pytest.mark.parametrize("bias", [False, True])
def test_a_linear_layer_before_a_batch_norm_is_packed(bias):
    model = built(lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 256, bias), nn.BatchNorm1d(256), nn.ReLU()))
    small, policy = applied(model, (4, 8, 0.0), Scheme())
    file = file_of(small, policy)
    assert len(file) < 192 * 256 / 2 + 8000
    assert error(Session(file).predict(images(9))[0], small, images(9)) < 0.05


def test_negative_and_dead_gains_survive_the_file():
    model = built(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten()))
    small, policy = applied(model, (3, 8, 0.0), Scheme("codebook"))
    with torch.no_grad():
        small[1].weight[:3], small[1].bias[2] = torch.tensor([-1.0, -0.2, 0.0]), 1.5
    assert error(Session(file_of(small, policy)).predict(images(9))[0], small, images(9)) < 0.03


@pytest.mark.parametrize("stored", [(2, 32, 0.0), (32, 32, 0.7)])
def test_compensation_and_bias_correction_beat_the_nearest_level(stored):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 32))
    mixing = torch.randn(12, 48)
    sample, fresh = (torch.randn(2000, 12) @ mixing + 0.1 * torch.randn(2000, 48) + 2 for _ in range(2))
    policy = Policy(layers={"0": LayerPolicy(32, *stored)})
    small = Pruner(model, analyse(model, sample[:2]), sample, Scheme()).apply(policy, {}).model
    weight = model[0].weight.detach()
    if stored[2]:
        nearest = weight * (weight.abs() > weight.abs().quantile(0.7))
    else:
        step = weight.abs().amax(1, keepdim=True) / 2
        nearest = ((weight / step).floor().clamp(-2, 1) + 0.5) * step
    assert error(small(fresh), model, fresh) < 0.7 * error(F.linear(fresh, nearest, model[0].bias), model, fresh)
    assert (small(fresh) - model(fresh)).mean(0).abs().max() < 0.1


def test_steps_and_centroids_reach_the_known_optimum_for_a_normal_distribution():
    """Max (1960) gives a squared error of 0.0374 for eight even levels, and of 0.0345 for eight free ones."""
    weight = torch.randn(1, 100_000, generator=torch.Generator().manual_seed(0))
    errors = []
    for kind in ("uniform", "codebook"):
        quantizer = Quantizer(weight, LayerPolicy(1, 3, 8), Scheme(kind))
        quantizer.fit(weight)
        errors.append(F.mse_loss(quantizer(weight), weight).item())
    assert errors == pytest.approx([0.0374, 0.0345], rel=0.04)


def test_steps_centroids_and_input_steps_train(trained):
    model, _ = applied(trained, (3, 4, 0.0), Scheme("codebook"))
    before = copy.deepcopy(model[3].quantizer.state_dict())
    after = fine_tune(model, 320)[3].quantizer.state_dict()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        *("log_steps", "centroids", "log_input_step")
    }


def test_dampening_clears_the_edges_between_levels(trained, monkeypatch):
    def on_an_edge():
        layer = fine_tune(applied(trained, (2, 8, 0.0), Scheme())[0], 9600)[3]
        return float(((layer.weight.flatten(1) / layer.quantizer.scales() + 1) % 2 - 1).abs().lt(0.2).float().mean())

    monkeypatch.setattr("automc.policies.quantization._hooks._SETTLING_PULL", 0.05)
    dampened = on_an_edge()
    monkeypatch.setattr("automc.policies.quantization._hooks._DAMPENING", 0.0)
    assert dampened < on_an_edge() / 2


def test_sparsity_follows_the_cubic_schedule():
    model, _ = applied(built(nets.ResNet), (32, 32, 0.9), Scheme(), will_train=True)
    hook, mask, found = GradualSparsity(model), model.get_submodule("late.1.a.0").quantizer.mask, []
    for progress in (0, 0.1, 0.2, 0.4, 1):
        before = mask.clone()
        hook.after_step(model, progress)
        found.append(1 - mask.float().mean().item())
        assert Counter((mask & ~before).flatten().tolist())[True] == 0
    assert found == pytest.approx([0.6, 0.9 - 0.3 * 0.75**3, 0.9 - 0.3 / 8, 0.9, 0.9], abs=0.001)
