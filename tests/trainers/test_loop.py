import itertools
import math
import random
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from automc.config import load_config
from automc.core import AutomcError, LayerPolicy, Scheme
from automc.data import Split
from automc.data._tokens import TokenSplit
from automc.engine.trial._fine_tune import _freezes_norms
from automc.engine.trial._training_settings import recipe_of
from automc.engine.trial._workload import TrainingSetup
from automc.graph import analyse, apply_plan
from automc.policies.quantization import Quantizer
from automc.runtimes import Session, export_float, serialise
from automc.tasks import TASKS, relative_error
from automc.trainers import (
    LEARNING_RATES,
    Distillation,
    Recipe,
    Teacher,
    TrainLimits,
    choose_autocast_dtype,
    choose_optimizer,
    default_rate,
    should_freeze_bn,
    train,
)
from automc.trainers._batches import batches
from automc.trainers._cpu_kernels import fast_backward
from tests import nets
from tests.nets import built, images

task = TASKS["classification"]()
RECIPE = Recipe("muon", 0.01, 1e-4, 32, Distillation(4.0), seed=0, device=nets.DEVICE)


def split_of(count, augmentations=()):
    """The label is the brightest channel."""
    inputs = images(count)
    return Split(inputs.permute(0, 2, 3, 1).numpy().copy(), inputs.mean((2, 3)).argmax(1).numpy(), augmentations)


def plain_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    )


@pytest.mark.parametrize(("optimizer", "bfloat16"), [*((name, False) for name in LEARNING_RATES), ("muon", True)])
def test_every_optimizer_learns_and_stops_at_the_number_of_examples(optimizer, bfloat16):
    model, split = plain_net(), split_of(256)
    recipe = replace(
        RECIPE, optimizer=optimizer, lr=0.03 if "adam" in optimizer else 0.1, half=torch.bfloat16 if bfloat16 else None
    )
    *_, report = train(model, split, task, None, recipe, TrainLimits(600, examples=3200))
    assert (report.examples, report.progress, model.training) == (3200, 1, False)
    assert task.score([model(images(256))], split.targets) > 85


def test_distillation_needs_no_true_labels_and_follows_the_kept_channels():
    original, split = built(nets.ResNet), split_of(512)
    structure = analyse(original, images(2))
    plan = structure.plan({"stem.0": np.arange(4), "late.0.b.0": np.arange(3, 9)}, ("late.1",))
    kept = {module: feature.kept(plan) for module, feature in structure.features.items()}
    teacher = Teacher(Session(serialise(export_float(original, images(1), features=kept))), split)

    def divergence(features):
        student = apply_plan(original, plan)
        if features:
            list(
                train(
                    student,
                    split,
                    task,
                    teacher,
                    replace(RECIPE, distillation=Distillation(4, features)),
                    TrainLimits(600, 4096),
                )
            )
        return task.divergence([student(images(256, 9))], [original(images(256, 9))])

    assert divergence(kept) < 0.3 * divergence(None)


class Echo:
    def predict(self, inputs):
        return [inputs]


@pytest.mark.parametrize(("start", "progress", "plain"), [(0, 0.0, True), (5000, 0.5, False), (5000, 0.9, True)])
def test_the_teacher_answers_for_the_very_inputs_that_the_student_sees(start, progress, plain):
    split = split_of(50, ("crop", "flip"))
    seen = list(itertools.islice(batches(split, Teacher(Echo(), split), 10, 0, start, 0, 1, lambda: progress), 15))
    for batch in seen:
        torch.testing.assert_close(batch.teacher_outputs[0].float(), batch.inputs, atol=0.02, rtol=0.01)
    assert len(torch.cat([batch.inputs for batch in seen]).unique(dim=0)) == (50 if plain else 150)


@pytest.mark.parametrize(("start", "distils"), [(0, True), (5000, True), (5000, False)])
def test_each_worker_makes_only_its_share_of_the_same_batches(start, distils, monkeypatch):
    split, made, preprocess = split_of(50, ("crop", "flip")), [], Split._preprocess
    monkeypatch.setattr(Split, "_preprocess", lambda self, array: made.append(len(array)) or preprocess(self, array))

    def stream(rank, workers, device="cpu"):
        found = batches(split, Teacher(Echo(), split) if distils else None, 10, 0, start, rank, workers, float, device)
        return [(each.inputs, each.targets, *(each.teacher_outputs or ())) for each in itertools.islice(found, 20)]

    # By its other name, the CPU is treated as a GPU is.
    shares = [stream(rank, 3, "cpu:0" if rank == 1 else "cpu") for rank in range(3)]
    assert max(made) == 16 * 4
    joined = [tuple(map(torch.cat, zip(*parts, strict=True))) for parts in zip(*shares, strict=True)]
    torch.testing.assert_close(joined, stream(0, 1))


def test_sgd_survives_a_first_step_that_overflows_in_float16():
    model, split, gains = plain_net(), split_of(256), itertools.chain([math.inf], itertools.repeat(1.0))
    model[4].bias.register_hook(lambda gradient: gradient * next(gains))
    # In parts, since a CUDA graph would not call the hook.
    recipe = replace(RECIPE, optimizer="sgd", lr=0.1, half=torch.float16, accumulate=2)
    torch.use_deterministic_algorithms(True)  # It fills uninitialised memory with NaN.
    try:
        list(train(model, split, task, None, recipe, TrainLimits(600, examples=256)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not model[4].weight.equal(plain_net()[4].weight)


def test_a_diverging_loss_is_an_error_that_names_the_rate():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.Linear(64, 3))
    with pytest.raises(AutomcError, match=r"train\.lr"):
        list(train(model, split_of(64), task, None, replace(RECIPE, optimizer="sgd", lr=1e20), TrainLimits(600, 3200)))


@pytest.mark.parametrize(("bits", "norms_fit", "frozen"), [(4, True, True), (2, True, False), (2, False, True)])
def test_coarse_weights_train_with_batch_statistics_where_those_fit_the_data(bits, norms_fit, frozen):
    model = plain_net()
    model[0].quantizer = Quantizer(model[0].weight, LayerPolicy(8, bits), Scheme())
    setup = TrainingSetup(None, {}, "muon", 1.0, 64, True, 0, norms_fit_augmented_data=norms_fit)
    assert _freezes_norms(model, setup) == frozen


def test_muon_is_chosen_for_convolutions_and_not_for_wide_linear_layers():
    assert choose_optimizer(nn.Conv2d(64, 64, 3), 64 * 64 * 9 * 256, 64) == "muon"
    assert choose_optimizer(nn.Linear(512, 512), 512 * 512, 64) == "adamw"


def test_a_batch_in_parts_and_recomputed_activations_change_nothing():
    def trained(model, **settings):
        recipe = replace(RECIPE, optimizer="sgd", lr=0.1, **settings)
        list(train(model, split_of(64), task, None, recipe, TrainLimits(1e9, 128)))
        return model.state_dict()

    torch.testing.assert_close(trained(plain_net(), accumulate=5), trained(plain_net()))
    calls, model = [], built(nets.ResNet)
    model.late[0].b[0].register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        found, wanted = trained(model, recompute=True), trained(built(nets.ResNet))
    assert sum(calls) == 2 * 4
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("rules", "epochs", "kept"),
    [
        ({"score": 60}, 3, 3),
        ({"patience": 2}, 5, 3),
        ({"patience": 9}, 6, 6),
        ({"patience": 2, "direction": -1}, 3, 1),
        ({"score": 99}, 6, None),
    ],
)
def test_stop_rules_combine_and_patience_keeps_the_best_epoch(rules, epochs, kept):
    scores, weights, model = iter([10, 50, 70, 20, 30, 80]), [], plain_net()

    def validate(model):
        assert not model.training
        weights.append(model[0].weight.to("cpu", copy=True))
        return next(scores)

    *_, report = train(model, split_of(64), task, None, RECIPE, TrainLimits(1e9, 6 * 64, **rules), validate)
    assert (report.examples, report.progress) == (64 * epochs, 1)
    assert [seen for seen, _ in report.scores] == [64 * (at + 1) for at in range(len(weights))]
    assert kept is None or torch.equal(model[0].weight, weights[kept - 1])


def test_each_epoch_ends_in_a_checkpoint_from_which_the_schedule_goes_on(monkeypatch):
    monkeypatch.setattr("automc.trainers._state._SOONEST_CHECKPOINT_SECONDS", 0)
    reports = train(
        plain_net(), split_of(64), task, None, RECIPE, TrainLimits(1e9, 256, progress=0.2, checkpoints=True)
    )
    saved = [(report.examples, report.progress) for report in reports if report.weights]
    assert saved == [(64, pytest.approx(0.4)), (128, pytest.approx(0.6)), (192, pytest.approx(0.8))]


@pytest.mark.parametrize(
    ("optimizer", "columns", "output"),
    [
        *((name, (-2, 4), 1.0) for name in LEARNING_RATES),
        ("adamw", (3, 3), 1.0),
        ("muon", (-5, 0), 1.0),
        ("adamw", (0, 0), 1e-4),
    ],
)
def test_a_model_in_raw_units_wins_back_most_of_what_pruning_lost(optimizer, columns, output):
    torch.manual_seed(0)
    units = torch.logspace(*columns, 16)
    original, rows = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(512, 16) * units
    original[0].weight.data /= units
    original[2].weight.data *= output
    original[2].bias.data *= output
    student, wanted = deepcopy(original), [original(rows).detach()]
    student[2].weight.data[:, :8] = 0
    split, regression = Split(rows.numpy(), np.zeros((512, 0), np.float32)), TASKS["regression"]()
    regression.adapt(wanted, wanted[0])
    teacher = Teacher(SimpleNamespace(predict=lambda inputs: [original(inputs).detach()]), split)
    before = relative_error([student(rows)], wanted)
    recipe = replace(RECIPE, optimizer=optimizer, lr=default_rate(optimizer), pretrained=True)
    list(train(student, split, regression, teacher, recipe, TrainLimits(1e9, 1600)))
    assert relative_error([student(rows)], wanted) < 0.4 * before


@pytest.mark.parametrize(
    ("errors", "keeps"),
    [
        (([1.0], [1.01]), True),
        (([1.0], [math.nan]), True),
        (([2.0], [1.0]), False),
        (([1.0, 5.0, 9.0], [1.2, 5.3, 9.2]), True),
        (([1.0, 1.0, 1.0], [2.0, 2.0, 100.0]), True),
        (([1.0, 1.0, 1.0], [0.2, 0.3, 3.0]), False),
    ],
)
def test_the_given_weights_come_back_if_the_trained_ones_are_worse(errors, keeps):
    model, errors = built(nets.ResNet), iter(errors)
    given = deepcopy(model.state_dict())
    list(train(model, split_of(64), task, None, RECIPE, TrainLimits(1e9, 128), None, lambda _: next(errors)))
    assert all(torch.equal(tensor, given[name]) for name, tensor in model.state_dict().items()) == keeps


def test_probes_neither_copy_nor_change_the_model():
    class Uncopyable(nn.Sequential):
        def __deepcopy__(self, memo):
            raise AssertionError("copied")

    model = Uncopyable(built(nets.ResNet)).eval()
    given = deepcopy(model.state_dict())
    choose_autocast_dtype(model, images(8), "cpu")
    assert should_freeze_bn(model, 50 * images(8))
    assert not any(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), given, rtol=0, atol=0)
    recipe = replace(RECIPE, frozen_norms=True, probes_rate=True, pretrained=True)
    list(train(model, split_of(64), task, None, recipe, TrainLimits(1e9, 64)))


@pytest.mark.parametrize("seed", range(12))
def test_the_fast_depthwise_gradients_are_those_of_pytorch(seed):
    draw = random.Random(seed)
    kernel, stride, padding, dilation = (
        (draw.choice(among), draw.choice(among)) for among in ((1, 3, 4, 5, 7), (1, 2, 3), (0, 1, 2), (1, 2))
    )
    torch.manual_seed(seed)
    layer, halved = nn.Conv2d(6, 6, kernel, stride, padding, dilation, 6, bias=seed % 3 > 0), seed % 2 == 0
    inputs = torch.randn(3, 6, draw.randint(13, 20), draw.randint(13, 20), requires_grad=True)
    weights, leaves = torch.randn_like(layer(inputs)), [inputs, *layer.parameters()]
    with torch.autocast("cpu", enabled=halved), fast_backward(layer, "cpu"):
        outputs = layer(inputs)
    assert "Depthwise" in outputs.grad_fn.name()
    wanted = torch.autograd.grad(layer(inputs), leaves, weights)
    for ours, theirs in zip(torch.autograd.grad(outputs.float(), leaves, weights), wanted, strict=True):
        assert (ours - theirs).abs().max() < (0.03 if halved else 1e-4) * theirs.abs().max()


def test_searched_weights_scale_the_terms_of_the_loss():
    config = load_config({"methods": {"feature_weight": {"low": 0, "high": 4}, "label_weight": {"choices": [0, 1]}}})
    assert [each.name for each in config.hyperparameters()] == ["methods.feature_weight", "methods.label_weight"]
    recipe = recipe_of(config.fixed({"methods.feature_weight": 0.5, "methods.label_weight": 1}), "muon")
    logits, maps = torch.ones(2, 3), images(2)
    distillation = replace(recipe.distillation, features={"stage": None})
    loss = distillation.loss(task, [logits, maps + 1], [logits, maps], torch.tensor(7.0))
    assert float(loss) == pytest.approx(7 + 0.5 * 300 / float(maps.var()), rel=0.01)


def test_padding_counts_in_no_hidden_state_loss():
    torch.manual_seed(0)
    logits, ours, theirs = torch.randn(2, 3), torch.randn(2, 5, 8), torch.randn(2, 5, 12)
    mask = torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]])
    distillation = Distillation(1.0, {"block": tuple(range(2, 10))}, channel_axis=-1)

    def loss(ours):
        return distillation.loss(task, [logits, ours], [logits, theirs], None, mask)

    assert loss(ours) > 1
    assert loss(ours.where(mask.bool()[..., None], 1e6)) == loss(ours)
    assert loss(ours.where(~mask.bool()[..., None], theirs[..., 2:10])) < 1e-5


@pytest.mark.parametrize(("axis", "small", "large"), [(1, (2, 4, 3, 3), (2, 4, 7, 7)), (-1, (2, 5, 4), (2, 17, 4))])
def test_features_of_another_resolution_are_compared_by_their_means(axis, small, large):
    torch.manual_seed(0)
    logits, channels = torch.randn(2, 3), torch.randn([2, 4, 1, 1] if axis == 1 else [2, 1, 4])

    def loss(ours):
        teacher = [logits, channels.expand(large)]
        return Distillation(1.0, {"stage": None}, axis).loss(task, [logits, ours.expand(small)], teacher, None)

    assert loss(channels) < 1e-5 < 0.1 < loss(channels.flip(0))


@pytest.mark.parametrize("memory", [0, 10**6])
def test_the_teacher_gives_each_batch_of_texts_its_own_tokens(memory):
    mask = (np.arange(9) < np.random.default_rng(0).integers(1, 10, (40, 1))).astype(np.int64)
    arrays = {"input_ids": np.arange(360).reshape(40, 9) * mask, "attention_mask": mask}
    split = TokenSplit(arrays, np.zeros(40, np.int64), length=5)
    echo = SimpleNamespace(predict=lambda inputs: [inputs["input_ids"][..., None], inputs["input_ids"][:, 0]])
    teacher = Teacher(echo, split, memory)
    assert teacher.caches == bool(memory)
    assert teacher.nbytes == (8 * (mask.sum() + 40) if memory else 0)
    seen = list(itertools.islice(batches(split, teacher, 4, 0, 0, 0, 1, lambda: 0.0), 64))
    for batch in seen:
        torch.testing.assert_close(batch.teacher_outputs, echo.predict(batch.inputs))
        assert batch.token_mask.equal(batch.inputs["attention_mask"])
    # The later epochs are mixed, and a mixed text has no label.
    assert (seen[0].targets.shape, seen[-1].targets.shape) == ((4,), (4, 0))


@pytest.mark.parametrize("seed", range(4))
def test_a_mixed_text_keeps_its_length_its_first_token_and_its_separators(seed):
    draw, separator = np.random.default_rng(seed), 1
    lengths = draw.integers(2, 40, (64, 1))
    mask = (np.arange(40) < lengths).astype(np.int64)
    is_separator = (np.arange(40) == lengths - 1) | (np.arange(40) == lengths // 2)
    ids = np.where(is_separator, separator, draw.integers(2, 900, (64, 40))) * mask
    split = TokenSplit({"input_ids": ids, "attention_mask": mask}, np.zeros(64, np.int64), length=5)
    rows = split.cheapest_order(torch.arange(64))
    (plain, _), (mixed, _) = split.batch(rows), split.mixup(rows, torch.Generator().manual_seed(seed))
    changed = mixed["input_ids"] != plain["input_ids"]
    assert mixed["attention_mask"].equal(plain["attention_mask"])
    assert not changed[:, 0].any() and not changed[plain["input_ids"] <= separator].any()
    assert 0.15 < changed.sum() / mask.sum() < 0.45
    assert mixed["input_ids"].max() <= ids.max()


def test_a_frozen_vocabulary_stays_as_it_was_and_can_be_trained_afterwards():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5000, 4), nn.Flatten(), nn.Linear(8, 3))
    before = deepcopy(model)
    split = Split(np.arange(64).reshape(32, 2), np.arange(32) % 3)
    list(train(model, split, task, None, replace(RECIPE, optimizer="adamw", frozen_tables=True), TrainLimits(1e9, 128)))
    assert model[0].weight.equal(before[0].weight) and model[0].weight.requires_grad
    assert not model[2].weight.equal(before[2].weight)


class WithSpareLayers(nn.Module):
    """One layer is never used, and another only for the odd bright image, which a worker's share may lack."""

    def __init__(self):
        super().__init__()
        self.net, self.unused, self.rare = plain_net(), nn.Linear(3, 3), nn.Linear(3, 3)

    def logits(self, inputs):
        logits, bright = self.net(inputs), inputs.mean((1, 2, 3)) > 0.1
        return logits + self.rare(logits) * bright[:, None] if bright.any() else logits


class WithOwnCall(type(task)):
    def training_step(self, model, inputs, targets, features):
        outputs = [model.logits(inputs)]
        return outputs, self.loss(outputs, targets)


def trained_weights(rank=0):
    plain, spare, timed = plain_net(), WithSpareLayers(), plain_net()
    spare.forward = spare.logits
    split, recipe = split_of(61, ("crop", "flip")), replace(RECIPE, optimizer="sgd", lr=0.1, batch_size=15)
    list(train(plain, split, task, None, recipe, TrainLimits(1e9, 600)))
    # Shares of 8 and 7 examples make four parts and three.
    in_parts = replace(recipe, accumulate=4, recompute=True)
    list(train(spare, split, WithOwnCall("accuracy"), None, in_parts, TrainLimits(1e9, 300)))
    # The second worker's time is up at once, but only the first's clock counts.
    list(train(timed, split, task, None, recipe, TrainLimits(0 if rank else 1e9, 150)))
    return [model.state_dict() for model in (plain, spare, timed)]


def test_two_workers_reach_the_weights_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    workers = [subprocess.Popen([sys.executable, "-m", "tests.trainers.test_loop", tmp_path, rank]) for rank in "01"]
    assert [worker.wait(120) for worker in workers] == [0, 0]
    alone = trained_weights()
    assert not torch.allclose(alone[0]["0.weight"], plain_net()[0].weight, atol=1e-2)
    assert not torch.allclose(alone[1]["rare.weight"], WithSpareLayers().rare.weight, atol=1e-4)
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone, atol=1e-4, rtol=1e-3)


if __name__ == "__main__":
    folder, rank = sys.argv[1:]
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
    torch.save(trained_weights(int(rank)), f"{folder}/{rank}.pt")
    dist.destroy_process_group()
