import itertools

import pytest
import torch
import torch.nn.functional as F

from automc.tasks import TASKS

task = TASKS["embedding"]()


def people(count, each, noise, seed=0):
    torch.manual_seed(seed)
    identities = torch.arange(count).repeat_interleave(each)
    return torch.randn(count, 8)[identities] + noise * torch.randn(len(identities), 8), identities


@pytest.mark.parametrize("seed", range(4))
def test_the_loss_is_that_of_semi_hard_triplets_found_one_by_one(seed):
    vectors, identities = people(4, 3, 1.0, seed)
    distances, losses = torch.cdist(F.normalize(vectors), F.normalize(vectors)).square(), []
    for anchor, positive in itertools.permutations(range(12), 2):
        if identities[anchor] == identities[positive]:
            near, negatives = distances[anchor, positive], distances[anchor, identities != identities[anchor]].tolist()
            losses.append(max(near - min([each for each in negatives if each > near] or [max(negatives)]) + 0.2, 0))
    assert task.loss([vectors], identities) == pytest.approx(float(sum(losses)) / len(losses), abs=1e-4)


def test_a_batch_without_a_triplet_has_no_loss_and_a_finite_gradient():
    for identities in (torch.zeros(4), torch.arange(4)):
        vectors = torch.randn(4, 8, requires_grad=True)
        (loss := task.loss([vectors], identities)).backward()
        assert (loss, bool(vectors.grad.isfinite().all())) == (0, True)


@pytest.mark.parametrize(("count", "each"), [(20, 10), (800, 2)])
def test_verification_is_near_the_best_thresholds_balanced_accuracy(count, each):
    vectors, identities = people(count, each, 0.7)
    first, second = torch.triu_indices(len(vectors), len(vectors), 1)
    similar, same = (
        (F.normalize(vectors) @ F.normalize(vectors).T)[first, second],
        identities[first] == identities[second],
    )
    best = max(
        50 * ((similar[same] >= at).float().mean() + (similar[~same] < at).float().mean())
        for at in torch.linspace(0.1, 0.6, 26)
    )
    assert task.score([vectors], identities) == pytest.approx(best, abs=1)
    assert task.near_chance([torch.randn_like(vectors)], identities)
