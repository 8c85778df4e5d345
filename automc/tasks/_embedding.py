import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import InputError
from automc.tasks._task import AGREEMENT, Task, as_columns

_MARGIN = 0.2
_MOST_PAIRS, _THRESHOLD_FOLDS = 20_000, 10
_NEAR_CHANCE = 55.0


class Embedding(Task):
    """The model's first output is a vector for each example. Vectors are compared by their direction."""

    metrics = ("verification",)
    can_estimate = False

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if as_columns(outputs).shape[1] < 2:
            raise InputError(
                f"An embedding is a vector, but the model's output has the shape {tuple(outputs[0].shape)}"
            )
        if targets.ndim == 1 and not 1 < len(targets.unique()) < len(targets):
            raise InputError("Each split of an embedding task needs two identities, and two examples of one of them")

    def answers(self, outputs: list[Tensor]) -> Tensor:
        return F.normalize(as_columns(outputs))

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        """The triplet loss of Schroff et al. (FaceNet, 2015), from one matrix of squared distances.

        Each pair of one identity takes the nearest negative that lies beyond it, or else the farthest.
        """
        vectors = self.answers(outputs)
        distances, same = 2 - 2 * vectors @ vectors.T, targets[:, None] == targets
        negatives = distances.masked_fill(same, torch.inf).sort(1).values
        last = (~same).sum(1, keepdim=True) - 1
        beyond = torch.searchsorted(negatives.detach(), distances.detach(), right=True)
        chosen = negatives.gather(1, beyond.minimum(last).clamp_min(0))
        pairs = same.clone().fill_diagonal_(False) & (last >= 0)
        return (distances[pairs] - chosen[pairs] + _MARGIN).relu().sum() / pairs.sum().clamp_min(1)

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        return (self.answers(outputs) - self.answers(original)).square().sum(1).mean()

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        """As on LFW: pairs of both kinds count equally, and each tenth is judged at the threshold best for the rest."""
        vectors = self.answers(outputs)
        if self.metric == AGREEMENT:
            return 100 * float(F.cosine_similarity(vectors.double(), targets.double()).mean().round(decimals=9))
        same, different = ((vectors[first] * vectors[second]).sum(1) for first, second in _pairs(targets))
        folds = min(_THRESHOLD_FOLDS, len(same), len(different))
        right = [0, 0]
        for fold in range(folds):
            judged = [torch.arange(len(each)) % folds == fold for each in (same, different)]
            threshold = _threshold(same[~judged[0]], different[~judged[1]]) if folds > 1 else 0.5
            right[0] += int((same[judged[0]] >= threshold).sum())
            right[1] += int((different[judged[1]] < threshold).sum())
        return 50 * (right[0] / len(same) + right[1] / len(different)) if folds else 50.0

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        return self.score(outputs, targets) < _NEAR_CHANCE

    def standard_error(self, outputs: list[Tensor], targets: Tensor) -> float:
        return self._error_between_folds(outputs, targets, targets if targets.ndim == 1 else torch.arange(len(targets)))


def _pairs(identities: Tensor) -> list[Tensor]:
    """Those of one identity, and those of two: all where they are few, and otherwise always the same sample."""
    generator, count = torch.Generator().manual_seed(0), len(identities)
    if count**2 <= 100 * _MOST_PAIRS:
        pairs = torch.triu_indices(count, count, 1)
    else:
        # Random pairs are seldom of one identity, and neighbours in sorted order mostly are.
        order = identities.argsort(stable=True)
        near = [torch.stack([order[:-gap], order[gap:]]) for gap in range(1, 11)]
        near = [each[:, identities[each[0]] == identities[each[1]]] for each in near]
        drawn = torch.randint(count, (2, 2 * _MOST_PAIRS), generator=generator)
        pairs = torch.cat([*near, drawn[:, drawn[0] != drawn[1]]], 1)
    pairs = pairs[:, torch.randperm(pairs.shape[1], generator=generator)]
    same = identities[pairs[0]] == identities[pairs[1]]
    return [pairs[:, kind][:, :_MOST_PAIRS] for kind in (same, ~same)]


def _threshold(same: Tensor, different: Tensor) -> float:
    similarities, order = torch.cat([same, different]).sort()
    gains = torch.cat([torch.full_like(same, -1 / len(same)), torch.full_like(different, 1 / len(different))])
    at = int(gains[order].cumsum(0).argmax())
    return float(similarities[at : at + 2].mean())
