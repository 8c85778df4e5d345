"""The refit, on each kind of layer and of input, and the probes that are made of it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.core import Artifact, ExportSpec, LayerPolicy, Manifest, ModelFile, Policy, Scheme
from automc.graph import analyse, apply_plan
from automc.models import save_weights
from automc.policies import RANKINGS, Exporter, Pruner, convert, restore
from automc.policies.pruning import Affine, capture_layers, rows_at, sample_positions
from automc.runtimes import Session
from tests import nets
from tests.graph.test_kinds import Composed
from tests.nets import built, images
from tests.policies.test_pruner import error, halved, prune


class ByKeyword(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(weight=self.weight, input=F.pad(x, (0, 1, 0, 1)), stride=2, bias=self.bias)


class LinearByKeyword(nn.Linear):
    def forward(self, x):
        return F.linear(x, weight=self.weight, bias=self.bias)


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (ByKeyword(3, 4, 3), (3, 8, 8)),
        (LinearByKeyword(8, 4), (3, 8)),
        (nn.Conv1d(3, 4, 4, padding="same", dilation=3), (3, 20)),
        (nn.Conv2d(3, 4, 1, 3, 1), (3, 40, 40)),
        (nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), (3, 8, 8)),
        (nn.Conv3d(3, 4, (1, 2, 3), (1, 2, 1), padding="valid"), (3, 4, 5, 6)),
        (nn.ConvTranspose1d(3, 4, 3, 3), (3, 8)),
        (nn.ConvTranspose2d(3, 4, (4, 3), (2, 3), (1, 0), (1, 2), dilation=(1, 2)), (3, 5, 6)),
    ],
)
def test_patches_times_the_weight_are_the_layers_output_however_it_is_called(layer, shape):
    model, inputs, captures = nn.Sequential(layer), torch.randn(4, *shape), []
    capture_layers(model, analyse(model, inputs), ["0"], inputs, captures.append)
    (capture,) = captures
    positions = sample_positions(capture)
    found = capture.patches(positions) @ Affine(model, capture.layer).matrix().T + layer.bias
    torch.testing.assert_close(found, rows_at(model(inputs), capture.channel_axis, positions))


@pytest.mark.parametrize("kind", [nets.Glu, nets.SubPixel, nets.Upsampled, nets.Siamese, nets.GroupedQueries])
def test_the_refit_halves_the_error_of_a_cut(kind):
    model = built(kind)
    pruned, fresh = prune(model, halved(model), images(256)), images(128, 9)
    assert error(pruned.model, model, fresh) < 0.5 * error(apply_plan(model, pruned.plan), model, fresh)
    torch.testing.assert_close(pruned.outputs[0], pruned.model(images(256)), atol=1e-4, rtol=1e-3)


def normalised(offset=0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 32, 1), nets.ChannelNorm(32, offset), nn.GELU(), nn.Conv2d(32, 4, 1)).eval()


@torch.no_grad()
def test_a_narrowed_layer_norm_gives_its_channels_their_old_mean_and_deviation():
    model, sample = normalised(), images(32)
    pruned = prune(model, halved(model), sample, "magnitude")
    wanted = model[:2](sample)[:, list(pruned.plan.kept["1.weight"][0])]
    found = torch.std_mean(pruned.model[:2](sample), (0, 2, 3))
    torch.testing.assert_close(found, torch.std_mean(wanted, (0, 2, 3)), atol=1e-3, rtol=1e-3)


def test_a_norm_that_does_more_than_scale_by_its_weight_is_left_as_it_was():
    model = normalised(offset=1)
    pruned = prune(model, halved(model), images(32))
    torch.testing.assert_close(pruned.model[1].state_dict(), apply_plan(model, pruned.plan)[1].state_dict())


@torch.no_grad()
def test_a_channel_that_sets_a_layer_norms_variance_stays_though_nothing_reads_it():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)).eval()
    model[0].weight[3] *= 5
    model[2].weight[:, [3, 7]] = 0
    inputs = torch.randn(512, 16)
    order = RANKINGS["reconstruct"](model, analyse(model, inputs[:2]), inputs, None)["0"].order
    assert order.index(3) > 4


def test_a_layer_whose_weight_has_another_user_is_not_refitted():
    def function(model, x):
        return model.head(model.a(x).relu()) + model.twin(torch.cat([x, x], 1))

    model = Composed(function, a=nn.Linear(4, 8), head=nn.Linear(8, 2), twin=nn.Linear(8, 2))
    model.twin.bias = model.head.bias
    pruned = prune(model, Policy(layers={"a": LayerPolicy(4)}), torch.randn(64, 4))
    assert torch.equal(pruned.model.twin.bias, model.twin.bias)


@pytest.mark.parametrize("method", RANKINGS)
def test_rows_that_are_not_finite_change_nothing_but_the_sample(method):
    def function(model, x):
        return model.feed(x).nan_to_num().mean(1)

    torch.manual_seed(0)
    model = Composed(function, feed=nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 8)))
    clean, fresh = torch.randn(128, 8, 4), torch.randn(128, 8, 4)
    padded = torch.cat([clean, torch.full((128, 3, 4), torch.nan)], 1)
    policy = Policy(layers={"feed.0": LayerPolicy(16), "feed.2": LayerPolicy(8, 6, 6)})
    assert error(prune(model, policy, padded, method).model, model, fresh) < 0.02


SCALES = torch.logspace(-2, 4, 16)


def uneven(scales, hidden=1):
    """The same function whatever the `scales` of its inputs, and those of its `hidden` channels."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)).eval().requires_grad_(False)
    model[0].weight *= (torch.ones(16) * hidden)[:, None] / scales
    model[0].bias *= hidden
    model[2].weight /= hidden
    return model, torch.randn(512, 4) @ torch.randn(4, 16) * scales + 0.1 * torch.randn(512, 16) * scales


@pytest.mark.parametrize("layers", [(8, 32, 32, 0.0), (16, 4, 8, 0.0), (16, 5, 5, 0.0), (16, 32, 32, 0.5)])
def test_inputs_of_very_uneven_scales_cost_little(layers):
    policy = Policy(layers={"0": LayerPolicy(*layers), "2": LayerPolicy(8, *layers[1:])})
    errors = []
    for scales in (torch.ones(16), SCALES):
        model, inputs = uneven(scales, hidden=scales if layers[0] < 16 else 1)
        errors.append(error(prune(model, policy, inputs[:384]).model, model, inputs[384:]))
    assert errors[1] < 2 * errors[0] + 0.005


def test_input_scales_reach_the_file_the_saved_model_and_the_next_round():
    model, inputs = uneven(SCALES)
    policy = Policy(layers={"0": LayerPolicy(16, 4, 8), "2": LayerPolicy(8, 4, 8)})
    small = prune(model, policy, inputs).model
    exporter = Exporter(small, policy, inputs[:1], ExportSpec())
    session = Session(exporter.file(exporter.calibrate(inputs)))
    assert error(lambda x: session.predict(x)[0], small, inputs) < 0.01
    saved = Artifact(ModelFile(b""), ModelFile(save_weights(small)), policy, Manifest())
    assert torch.equal(restore(model, saved)(inputs), small(inputs))
    folded = copy.deepcopy(model)
    folded.load_state_dict(convert(small, for_export=False)[0].state_dict())
    assert torch.equal(folded(inputs), small(inputs))


def test_groups_that_there_is_no_time_for_are_ranked_by_magnitude():
    model, sample = built(nets.ResNet), images(32)
    structure, allowed = analyse(model, sample[:2]), iter(range(4))
    whole, magnitude = (RANKINGS[method](model, structure, sample, None) for method in ("reconstruct", "magnitude"))
    hurried = RANKINGS["reconstruct"](model, structure, sample, None, lambda: next(allowed, None) is None)
    assert hurried == magnitude | {"early.0.a.0": whole["early.0.a.0"]}


def test_a_wide_convolution_drops_copies_first():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 288, 3), nn.ReLU(), nn.Conv2d(288, 8, 3)).eval().requires_grad_(False)
    model[0].weight[278:], model[0].bias[278:] = model[0].weight[0], model[0].bias[0]
    order = RANKINGS["reconstruct"](model, analyse(model, images(2)), images(64), None)["0"].order
    assert len({0, *range(278, 288)}.intersection(order[:15])) >= 9


def chain(first=None):
    stages = [nn.Sequential(nets.unit(8, 8), nn.ReLU(inplace=True)) for _ in range(3)]
    return built(lambda: nn.Sequential(first or nets.unit(3, 8), *stages, nn.Conv2d(8, 2, 1)))


@pytest.mark.parametrize("unseen", [False, True])
def test_a_probe_of_the_last_group_is_its_refit_without_a_second_run_of_what_comes_before(unseen):
    model, sample, runs = chain(), images(32), []
    inputs = images(8, 9) if unseen else sample
    before, structure = copy.deepcopy(model.state_dict()), analyse(model, sample[:2])
    rankings, pruner = RANKINGS["magnitude"](model, structure, sample, None), Pruner(model, structure, sample, Scheme())
    pruner.probe(Policy(layers={"1.0.0": LayerPolicy(4)}), rankings, inputs)
    policy = Policy(layers={"3.0.0": LayerPolicy(4)})
    with model[2][0][0].register_forward_hook(lambda *_: runs.append(1)):
        (probed,) = pruner.probe(policy, rankings, inputs)
    assert not runs
    torch.testing.assert_close(probed, pruner.apply(policy, rankings).model(inputs))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(model(sample), pruner.outputs[0])


def test_a_probe_runs_a_stage_that_has_a_side_effect():
    def remember(stage, x):
        stage.seen = x.mean()
        return stage.conv(x)

    inner = chain(Composed(remember, conv=nets.unit(3, 8)))
    model = Composed(lambda m, x: m.c(m.b(m.a(x))) + m.a.seen, a=inner[0], b=inner[1], c=inner[4])
    sample, other = images(16), images(16, 9) + 3
    pruner = Pruner(model, analyse(model, sample[:2]), sample, Scheme())
    first = pruner.probe_int8("c", sample)
    model(other)
    torch.testing.assert_close(pruner.probe_int8("c", sample), first)
