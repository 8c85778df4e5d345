"""Each metric against an independent answer."""

import math

import pytest
import torch
from sklearn import metrics
from torch import nn

from automc.core import InputError
from automc.tasks import AGREEMENT, TASKS


def outputs_and_targets(task, seed=0):
    """A model that is right more often than not."""
    torch.manual_seed(seed)
    truth = torch.randn(400, 5)
    return truth + 0.7 * torch.randn(400, 5), task.pseudo_labels([truth])


@pytest.mark.parametrize("name", ["classification", "multilabel", "regression"])
def test_the_original_agrees_with_itself_and_noise_is_chance(name):
    task = TASKS[name](AGREEMENT)
    outputs, targets = outputs_and_targets(task)
    task.check([outputs], targets, 0)
    assert task.score([outputs], task.pseudo_labels([outputs])) == 100
    assert task.divergence([outputs], [outputs], 4) == pytest.approx(0, abs=1e-5)
    noise = torch.randn_like(outputs)
    assert 0 < task.divergence([outputs + 0.1 * noise], [outputs]) < task.divergence([outputs + noise], [outputs])
    assert task.loss([outputs], targets) < task.loss([noise], targets)
    assert (task.near_chance([noise], targets), task.near_chance([outputs], targets)) == (True, False)
    with pytest.raises(InputError):
        task.check([outputs[:, :3]], targets, 0)


@pytest.mark.parametrize(
    ("name", "metric", "reference"),
    [
        ("classification", "f1", lambda y, x: metrics.f1_score(y, x.argmax(1), average="macro")),
        ("classification", "auc", lambda y, x: metrics.roc_auc_score(y, x.softmax(1), multi_class="ovr")),
        ("multilabel", None, metrics.average_precision_score),
        ("multilabel", "f1", lambda y, x: metrics.f1_score(y, x > 0, average="macro")),
        ("multilabel", "auc", metrics.roc_auc_score),
        ("regression", None, metrics.r2_score),
    ],
)
def test_a_metric_equals_scikit_learns(name, metric, reference):
    task = TASKS[name](metric)
    outputs, targets = outputs_and_targets(task)
    assert task.score([outputs], targets) == pytest.approx(100 * reference(targets, outputs), abs=1e-3)


def test_a_rare_class_that_is_ranked_well_is_not_chance():
    targets = (torch.arange(500) < 5).long()
    assert not TASKS["classification"]("auc").near_chance([torch.stack([torch.full((500,), 3.0), targets], 1)], targets)


def test_giving_no_label_does_not_agree_with_giving_few():
    assert TASKS["multilabel"](AGREEMENT).score([-torch.ones(100, 100)], torch.eye(100)) == 0


def test_a_metric_of_another_task_is_refused():
    with pytest.raises(InputError, match="regression takes r2, not f1"):
        TASKS["regression"]("f1")


def test_multilabel_divergence_is_the_sum_over_labels():
    ours, theirs = torch.zeros(1, 2), torch.full((1, 2), math.log(3))
    by_hand = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    assert TASKS["multilabel"]().divergence([ours], [theirs]) == pytest.approx(2 * by_hand)


def test_a_final_sigmoid_is_noticed_and_small_logits_are_not_taken_for_one():
    logits, targets = nn.Parameter(torch.tensor([[0.2], [0.9]])), torch.tensor([[0.0], [1.0]])
    losses = []
    for outputs in (logits * 1, logits.sigmoid()[:, 0]):
        task = TASKS["multilabel"]()
        task.adapt([outputs], targets)
        losses.append(task.loss([outputs], targets).item())
    assert losses == pytest.approx([nn.functional.binary_cross_entropy_with_logits(logits, targets).item()] * 2)


def test_regression_does_not_depend_on_the_unit():
    found = []
    for unit in (1, 1e4):
        task = TASKS["regression"]()
        outputs, targets = (unit * each for each in outputs_and_targets(task))
        task.adapt([outputs], targets)
        found.append(float(task.divergence([outputs[:1]], [targets[:1]])))
    assert found[0] == pytest.approx(found[1], rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_ties_and_constant_labels_are_treated_as_in_scikit_learn(seed):
    torch.manual_seed(seed)
    targets, outputs = (torch.rand(60, 7) < 0.3).float(), torch.randint(-2, 3, (60, 7)).float()
    targets[:, 0], targets[:, 1] = 0, 1
    for metric, reference in {"map": metrics.average_precision_score, "auc": metrics.roc_auc_score}.items():
        expected = 100 * reference(targets[:, 2:], outputs[:, 2:])
        assert TASKS["multilabel"](metric).score([outputs], targets) == pytest.approx(expected)


def test_f1_of_ten_thousand_classes_equals_scikit_learns():
    torch.manual_seed(0)
    outputs = torch.rand(500, 10_000)
    targets = outputs.argmax(1).where(torch.rand(500) < 0.6, torch.randint(50, (500,)))
    expected = metrics.f1_score(targets, outputs.argmax(1), labels=targets.unique(), average="macro")
    assert TASKS["classification"]("f1").score([outputs], targets) == pytest.approx(100 * expected)
