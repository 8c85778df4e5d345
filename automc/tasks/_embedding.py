"""The embedding task."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.config import Config, DataConfig
from automc.core import AGREEMENT, InputError
from automc.data import (
    EncodedData,
    EncodedLabels,
    Examples,
    InputSettings,
    Split,
    TargetFormat,
    label_names,
    some,
    validation_share,
)
from automc.data.text import SentenceTargets
from automc.tasks._task import Task, as_columns

NEIGHBOURS = "neighbours"
_NEIGHBOURS, _MOST_QUERIES, _QUERIES_AT_ONCE = 10, 2000, 256
_MARGIN = 0.2
_MOST_PAIRS, _THRESHOLD_FOLDS = 20_000, 10
_NEAR_CHANCE = 55.0
_EXAMPLES_IN_A_RUN = 4


class IdentityTargets(TargetFormat):
    """An identity for each example. Each split numbers its own."""

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        config = settings.config
        if config.classes or (config.group and not config.unlabelled):
            raise InputError(
                "An embedding's labels are identities, which stay together. Leave out data.classes and data.group"
            )
        encoded = super().encode(examples, settings)
        if not examples["train"].labelled or "validation" not in examples:
            return encoded
        if both := sorted(set(label_names(examples["train"])) & set(label_names(examples["validation"]))):
            warning = f"Training and validation share identities ({some(both)}), so the score flatters the model."
            return replace(encoded, warnings=(*encoded.warnings, warning))
        return encoded

    def encode_labels(self, splits: Mapping[str, Examples], config: DataConfig) -> EncodedLabels:
        targets = {name: _renumbered(label_names(found)) for name, found in splits.items()}
        for name, identities in targets.items():
            if not 2 <= identities.max() + 1 < len(identities):
                raise InputError(f"The {name} data needs at least two identities, and two examples of one of them")
        return targets, ()

    def hold_out(self, whole: Split, examples: Examples, seed: int) -> tuple[Split, Split]:
        """Sets whole identities aside. Those with one example make no pair, and are taken last."""
        if not whole.labelled:
            return super().hold_out(whole, examples, seed)
        sizes = np.bincount(whole.labels)
        if len(sizes) < 4 or (sizes > 1).sum() < 2:
            raise InputError(
                "To set whole identities aside, the training data needs four, and two examples each of two of them. "
                "Give data.validation, or data.label=none if the labels are no identities"
            )
        shuffled = np.random.default_rng(seed % 2**32).permutation(len(sizes))
        paired, single = shuffled[sizes[shuffled] > 1], shuffled[sizes[shuffled] == 1]
        count = max(round(validation_share(len(whole)) * len(sizes)), 2)
        held = np.isin(whole.labels, np.r_[paired[: len(paired) // 2], single][:count])
        train, validation = whole.subset(np.flatnonzero(~held)), whole.subset(np.flatnonzero(held))
        return (
            replace(train, labels=_renumbered(train.labels)),
            replace(validation, labels=_renumbered(validation.labels)),
        )

    def shuffled(self, labels: np.ndarray, rows: Tensor, generator: torch.Generator) -> Tensor:
        """A triplet needs two examples of an identity in one batch, so an identity's examples come in runs."""
        identities, order = torch.tensor(labels)[rows].sort(stable=True)
        places = torch.arange(len(rows)) - torch.searchsorted(identities, identities)
        runs = (places % _EXAMPLES_IN_A_RUN == 0).cumsum(0) - 1
        return rows[order][torch.randperm(int(runs[-1]) + 1, generator=generator)[runs].argsort(stable=True)]


def _renumbered(identities: np.ndarray | list[str]) -> np.ndarray:
    return np.unique(identities, return_inverse=True)[1].astype(np.int64)


class Embedding(Task):
    """Metric learning. The model's first output is a vector for each example, and vectors are compared by cosine."""

    target_format: TargetFormat = IdentityTargets()
    can_estimate = False
    judges_whole_images = True

    def text_format(self, config: Config, model: nn.Module) -> TargetFormat:
        return SentenceTargets()

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if as_columns(outputs).shape[1] < 2:
            raise InputError(
                f"An embedding is a vector, but the model's output has the shape {tuple(outputs[0].shape)}"
            )
        if targets.ndim == 1 and not 1 < len(targets.unique()) < len(targets):
            raise InputError("Each split of an embedding task needs two identities, and two examples of one of them")

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        return F.normalize(as_columns(outputs))

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        """The triplet loss of Schroff et al. (FaceNet, 2015), from one matrix of squared distances.

        Each pair of one identity takes the nearest negative that lies beyond it, or else the farthest.
        """
        vectors = self.pseudo_labels(outputs)
        distances, same = 2 - 2 * vectors @ vectors.T, targets[:, None] == targets
        negatives = distances.masked_fill(same, torch.inf).sort(1).values
        last = (~same).sum(1, keepdim=True) - 1
        beyond = torch.searchsorted(negatives.detach(), distances.detach(), right=True)
        chosen = negatives.gather(1, beyond.minimum(last).clamp_min(0))
        pairs = same.clone().fill_diagonal_(False) & (last >= 0)
        return (distances[pairs] - chosen[pairs] + _MARGIN).relu().sum() / pairs.sum().clamp_min(1)

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        return (self.pseudo_labels(outputs) - self.pseudo_labels(original)).square().sum(1).mean()

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        """The metric. Verification is scored as on LFW.

        Pairs of both kinds count equally, and each tenth is judged at the threshold that is best for the rest.
        """
        vectors = self.pseudo_labels(outputs)
        if self.metric == NEIGHBOURS:
            return 100 * float(neighbours_kept(vectors, targets).mean())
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

    def other_scores(self, outputs: list[Tensor], original: list[Tensor], targets: Tensor) -> dict[str, float]:
        if self.metric == NEIGHBOURS:
            return {}
        kept = neighbours_kept(self.pseudo_labels(outputs), self.pseudo_labels(original))
        return {NEIGHBOURS: 100 * float(kept.mean())}

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        return self.score(outputs, targets) < _NEAR_CHANCE

    def standard_error(self, outputs: list[Tensor], targets: Tensor) -> float:
        if self.metric == NEIGHBOURS:
            kept = neighbours_kept(self.pseudo_labels(outputs), targets)
            return 100 * float(kept.std(correction=0)) / len(kept) ** 0.5
        return self._jackknife_error(outputs, targets, targets if targets.ndim == 1 else torch.arange(len(targets)))


def neighbours_kept(vectors: Tensor, original: Tensor) -> Tensor:
    """For some unit vectors, the share of the ten nearest others that are the same as among the original's."""
    count = min(_NEIGHBOURS, len(vectors) // 2)
    if not count:
        return torch.ones(1)

    def nearest(among: Tensor, rows: Tensor) -> Tensor:
        return (among[rows] @ among.T).scatter_(1, rows[:, None], -torch.inf).topk(count).indices

    queries = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:_MOST_QUERIES]
    shared = [
        (nearest(vectors, rows)[:, :, None] == nearest(original, rows)[:, None]).sum((1, 2))
        for rows in queries.split(_QUERIES_AT_ONCE)
    ]
    return torch.cat(shared).double() / count


def _pairs(identities: Tensor) -> list[Tensor]:
    """The pairs of one identity, and those of two: all where they are few, and otherwise a fixed sample."""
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
