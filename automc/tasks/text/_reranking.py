from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import AGREEMENT, InputError
from automc.data import Split
from automc.data.text import RelevanceTargets
from automc.tasks._task import Predict, Task, as_columns

_DEPTH = 10
# The score surrogate expects a unit of divergence to cost about 14 points, and scores that are all noise cost 50.
_DIVERGENCE_SCALE = 3.5
_NEAR_CHANCE = 52.0


class Reranking(Task):
    """A cross-encoder gives each pair of a query and a passage a score, by which a query's passages are sorted."""

    target_format = RelevanceTargets()
    can_estimate = False
    _most_relevant = 1.0
    _variance = 1.0

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if outputs[0].ndim > 2 or as_columns(outputs).shape[1] > 2:
            raise InputError(
                f"A reranker gives one score, or two logits, but the output has the shape {tuple(outputs[0].shape)}"
            )
        if self.metric == AGREEMENT and not targets[:, 1].any():
            # The original has yet to score this split.
            targets = torch.stack([targets[:, 0], torch.arange(len(targets))], 1)
        if not any(_can_be_ranked(targets[rows, 1]) for rows in _queries(targets)):
            raise InputError(
                "Reranking needs a query with passages that differ in relevance, in each split. The query is the "
                "first column of data.text. For one number for each text or pair, set `task: regression`"
            )

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:
        self._most_relevant = float(targets[:, 1].max())
        if self.metric == AGREEMENT:
            self._variance = _variance(targets[:, 1])

    def check_labels(self, statistics: list[Tensor], targets: Tensor) -> None:
        """Refuses nothing. Where there are labels, this is the task's first sight of all the original's scores."""
        self._variance = _variance(_scores(statistics))

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        """Targets as if all pairs were of one query, and each more relevant than the last."""
        return torch.stack([torch.zeros(len(outputs[0])), torch.arange(len(outputs[0]))], 1)

    def label(self, predict: Predict, split: Split) -> tuple[Tensor, list[Tensor]]:
        statistics = self.statistics(predict, split)
        return torch.stack([split.targets[:, 0], _scores(statistics)], 1), statistics

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(_scores(outputs), (targets[:, 1] / self._most_relevant).clamp(0, 1))

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """The logits' squared error, since a sigmoid would hide the order among the passages that are unlikely.

        It is a share of their variance on the validation set. That of a small batch may be next to nothing.
        """
        return _DIVERGENCE_SCALE * F.mse_loss(_scores(outputs), _scores(original)) / self._variance

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        return float(_by_query(self.metric, outputs, targets).mean())

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        return float(_by_query(AGREEMENT, outputs, targets).mean()) < _NEAR_CHANCE

    def standard_error(self, outputs: list[Tensor], targets: Tensor) -> float:
        scores = _by_query(self.metric, outputs, targets)
        return float(scores.std() / len(scores) ** 0.5) if len(scores) > 1 else 0.0


def _scores(outputs: list[Tensor]) -> Tensor:
    columns = as_columns(outputs)
    return columns[:, 1] - columns[:, 0] if columns.shape[1] == 2 else columns[:, 0]


def _variance(scores: Tensor) -> float:
    return float(scores.var(correction=0)) or 1.0


def _queries(targets: Tensor) -> Iterator[Tensor]:
    """The rows of each."""
    queries, order = targets[:, 0].sort(stable=True)
    return iter(order.split(queries.unique_consecutive(return_counts=True)[1].tolist()))


def _can_be_ranked(relevance: Tensor) -> bool:
    return bool(relevance.min() < relevance.max())


def _by_query(metric: str, outputs: list[Tensor], targets: Tensor) -> Tensor:
    """Out of 100, for each query for which some orders are better than others."""
    measure = _rank_agreement if metric == AGREEMENT else _ndcg
    scores, relevance = _scores(outputs).double(), targets[:, 1].double()
    found = [measure(scores[rows], relevance[rows]) for rows in _queries(targets) if _can_be_ranked(relevance[rows])]
    return 100 * torch.stack(found)


def _ndcg(scores: Tensor, relevance: Tensor) -> Tensor:
    """NDCG@10 with linear gains, as trec_eval has. Passages that tie share their mean gain."""
    discounts = 1 / torch.arange(2, min(len(scores), _DEPTH) + 2).double().log2()
    _, ties, counts = (-scores).unique(return_inverse=True, return_counts=True)
    gains = (torch.bincount(ties, relevance) / counts).repeat_interleave(counts)
    return gains[:_DEPTH] @ discounts / (relevance.sort(descending=True).values[:_DEPTH] @ discounts)


def _rank_agreement(scores: Tensor, relevance: Tensor) -> Tensor:
    """The share of pairs of passages that are in the right order. A tie counts half."""
    ordered = relevance[:, None] > relevance
    return ((scores[:, None] - scores)[ordered].sign().mean() + 1) / 2
