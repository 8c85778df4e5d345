import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Lasso, MultiTaskLasso
from torch import nn

from automc.graph import analyse
from automc.policies import RANKINGS
from tests import nets
from tests.nets import NETS, built, images

FROM_DATA = [method for method in RANKINGS if method != "magnitude"]


def rank(method, model, inputs, loss=None):
    """By default the task is to agree with the model."""
    with torch.no_grad():
        labels = None if loss else model(inputs).argmax(1)
    loss = loss or (lambda outputs: F.cross_entropy(outputs[0], labels))
    return RANKINGS[method](model, analyse(model, inputs[:2]), inputs, loss)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def linear(weight):
    layer = nn.Linear(*weight.T.shape)
    layer.weight.data, layer.bias.data = weight.clone(), torch.zeros(len(weight))
    return layer


def reading(weight, *after):
    """The channels of its group "0" are its inputs, and `weight` reads them."""
    return nn.Sequential(linear(torch.eye(weight.shape[1])), linear(weight), *after).eval()


def correlated(seed):
    """Inputs, and weights that read them."""
    inputs = noise(400, 8, seed=seed) @ (torch.eye(8) + 0.3 * noise(8, 8, seed=seed + 10))
    return inputs, noise(5, 8, seed=seed + 20)


def assert_valid(rankings, structure):
    assert rankings.keys() == structure.groups.keys()
    for name, ranking in rankings.items():
        assert sorted(ranking.order) == list(range(structure.groups[name].width))
        assert len(ranking.losses) == len(ranking.order)
        assert all(0 <= before <= after < float("inf") for before, after in pairwise(ranking.losses))
        assert ranking.losses[-1] > 0


def assert_follows(order, sizes_at):
    """At each penalty, the solver's survivors must be the end of the order."""
    widths = set()
    for penalty in np.geomspace(0.02, 20, 40):
        kept = np.flatnonzero(sizes_at(penalty)).tolist()
        assert set(order[len(order) - len(kept) :]) == set(kept)
        widths.add(len(kept))
    assert len(widths) >= 6


@pytest.mark.parametrize("method", RANKINGS)
@pytest.mark.parametrize("kind", NETS)
def test_every_group_is_ranked_and_nothing_else_changes(kind, method):
    model = built(kind)
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert_valid(rank(method, model, images(16)), analyse(model, images(2)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize("method", RANKINGS)
def test_the_global_seed_and_the_gradient_mode_do_not_matter(method):
    model = built(nets.InlineBranch)
    first = rank(method, model, images(64))
    torch.manual_seed(1)
    with torch.no_grad():
        assert rank(method, model, images(64)) == first


@pytest.mark.parametrize("method", FROM_DATA)
def test_dead_constant_and_unread_channels_go_first_whatever_their_weights(method):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 6), nn.Flatten()).eval()
    with torch.no_grad():
        model[0].weight[[1, 6]] *= 5
        model[0].bias[1], model[0].weight[4], model[0].bias[4], model[2].weight[:, 6] = -100, 0, 0.7, 0
    first = set(rank(method, model, images(512))["0"].order[:3])
    # These two refit as they go, and may come to read the unread channel in place of others.
    assert first > {1, 4} if method in ("proximal", "discrimination") else first == {1, 4, 6}


@pytest.mark.parametrize("method", FROM_DATA)
def test_losses_are_the_error_that_least_squares_leaves(method):
    inputs, weight = correlated(0)
    ranking = rank(method, reading(weight), inputs)["0"]
    inputs = inputs - inputs.mean(0)
    target = inputs @ weight.T
    for gone in range(1, 8):
        kept = inputs[:, list(ranking.order[gone:])]
        error = (kept @ torch.linalg.lstsq(kept, target).solution - target).square().sum() / target.square().sum()
        assert ranking.losses[gone - 1] == pytest.approx(float(error), abs=0.025)


class Joined(nn.Module):
    """One layer reads two groups."""

    def __init__(self):
        super().__init__()
        self.left, self.right = linear(torch.eye(6)[:3]), linear(torch.eye(6)[3:])
        self.head = linear(torch.diag(torch.tensor([3.0, 1, 2, 1, 2, 3])))

    def forward(self, x):
        return self.head(torch.cat([self.left(x), self.right(x)], 1))


@pytest.mark.parametrize("method", FROM_DATA)
def test_each_side_of_a_concatenation_is_ranked_by_its_own_weights(method):
    rankings = rank(method, Joined().eval(), noise(512, 6))
    assert (rankings["left"].order, rankings["right"].order) == ((1, 2, 0), (0, 1, 2))


@pytest.mark.parametrize("method", FROM_DATA)
@pytest.mark.parametrize("reason", ["too wide", "never varies"])
def test_a_group_without_a_usable_reader_is_ranked_by_magnitude(method, reason):
    torch.manual_seed(0)
    model, inputs = {
        "too wide": (nn.Sequential(nn.Conv2d(3, 80, 1), nn.Flatten(), nn.Linear(80 * 64, 4)), images(8)),
        "never varies": (nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 4)), torch.ones(8, 3)),
    }[reason]
    assert rank(method, model.eval(), inputs)["0"] == rank("magnitude", model, inputs)["0"]


def test_magnitude_adds_up_each_layers_share_of_squared_weights():
    model = nn.Sequential(linear(torch.tensor([[1.0], [2], [0]])), linear(torch.tensor([[3.0, 0, 1]]))).eval()
    ranking = rank("magnitude", model, noise(4, 1))["0"]
    assert ranking.order == (2, 1, 0)
    assert ranking.losses == pytest.approx((0.1, 0.9, 2.0))


@pytest.mark.parametrize("method", ["reconstruct", "proximal", "discrimination"])
def test_a_method_that_refits_drops_a_copy_before_a_weaker_channel(method):
    inputs = noise(512, 4)
    inputs[:, 3] = 0.9 * inputs[:, 0]
    weight = torch.tensor([[2.0, 0, 0, 2], [0, 1, 0, 0], [0, 0, 1.5, 0]])
    order = rank(method, reading(weight), inputs)["0"].order
    assert order[0] in (0, 3)
    assert order[1:3] == (1, 2)


@pytest.mark.parametrize("seed", range(3))
def test_lasso_keeps_what_scikit_learn_does_on_the_papers_design(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten()).eval().requires_grad_(False)
    model[2].weight *= 30 * torch.rand(8, 1, 1) + 3
    maps, weight = model[:2](images(32)), model[2].weight
    parts = torch.stack([F.conv2d(maps[:, [i]], weight[:, [i]]) for i in range(8)], -1)
    parts = (parts - parts.mean((0, 2, 3), keepdim=True)).flatten(0, 3).double()
    design = 20 * parts / weight.square().sum((0, 2, 3)).sqrt()
    order = rank("lasso", model, images(32))["0"].order
    assert_follows(order, lambda penalty: Lasso(penalty * 3, tol=1e-8).fit(design, parts.sum(1)).coef_)


@pytest.mark.parametrize("seed", range(3))
def test_proximal_keeps_what_scikit_learns_group_lasso_does(seed):
    inputs, weight = correlated(seed)
    order = rank("proximal", reading(weight), inputs)["0"].order
    x, y = inputs.double().numpy(), (inputs @ weight.T).double().numpy()
    assert_follows(order, lambda penalty: np.abs(MultiTaskLasso(penalty, tol=1e-8).fit(x, y).coef_).sum(0))


TASKS = {
    "logits": (nn.Identity(), F.cross_entropy),
    "log-probabilities": (nn.LogSoftmax(1), F.nll_loss),
    "probabilities": (nn.Sigmoid(), lambda output, labels: F.binary_cross_entropy(output[:, 0], labels.float())),
    "regression": (nn.Identity(), lambda output, labels: F.mse_loss(output[:, 0], 500 + 100.0 * labels)),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("telling", [1, 2])
def test_discrimination_keeps_a_quiet_channel_that_tells_the_class_over_a_loud_one(task, telling):
    """The model's own last layer is random, so only a trained auxiliary head can know."""
    last, loss = TASKS[task]
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 3, 1, bias=False)
    layers[0].weight.data = torch.eye(3)[..., None, None]
    layers[1].weight.data = torch.diag(torch.tensor([2.0, 1, 1]))[..., None, None]
    model = nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2), last).eval()
    inputs = noise(256, 3, 1, 1) + 0.3 * noise(256, 3, 4, 4, seed=1)
    labels = (inputs[:, telling].mean((1, 2)) > 0).long()
    assert rank("reconstruct", model, inputs)["0"].order[-1] == 0
    order = rank("discrimination", model, inputs, lambda outputs: loss(outputs[0], labels))["0"].order
    assert order == (3 - telling, 0, telling)


def test_discrimination_judges_the_output_layer_by_the_tasks_own_loss():
    inputs = noise(512, 2)
    # The loud channel raises both logits alike.
    model, labels = reading(torch.tensor([[1.3, -1], [1.3, 1]])), (inputs[:, 1] > 0).long()
    assert rank("reconstruct", model, inputs)["0"].order == (1, 0)
    assert rank("discrimination", model, inputs, lambda out: F.cross_entropy(out[0], labels))["0"].order == (0, 1)


class Shaped(nn.Module):
    """Its layers see time before examples, or after, and it has two outputs."""

    def __init__(self, time_first, shape):
        super().__init__()
        self.time_first, self.shape = time_first, shape
        self.mlp = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        y = self.mlp(x.transpose(0, 1)).transpose(0, 1) if self.time_first else self.mlp(x)
        return self.shape(y), y.sum(1)


@pytest.mark.parametrize("scored", [0, 1])
@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("shape", [lambda y: y, lambda y: y.mean((1, 2))], ids=["map", "number"])
def test_discrimination_hands_the_task_outputs_shaped_like_the_models(shape, time_first, scored):
    torch.manual_seed(0)
    model, inputs = Shaped(time_first, shape).eval(), noise(16, 5, 3)
    targets = [output.detach() for output in model(inputs)]

    def loss(outputs):
        assert [output.shape for output in outputs] == [target.shape for target in targets]
        return F.mse_loss(outputs[scored], targets[scored])

    assert_valid(rank("discrimination", model, inputs, loss), analyse(model, inputs[:2]))
