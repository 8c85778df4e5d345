from typing import Any

import torch
from torch import Tensor, nn

from automc.config import Config
from automc.core import AGREEMENT, InputError
from automc.data import Split, TargetFormat
from automc.data.text import SentenceTargets
from automc.models import forward, pipeline_of
from automc.tasks._embedding import NEIGHBOURS, Embedding, IdentityTargets, neighbours_kept
from automc.tasks._task import Predict

_NEAR_CHANCE = 10.0


class SentenceEmbedding(Embedding):
    """Embeddings of texts. An `hf:` encoder's file gives a vector for each token, which are pooled here."""

    target_format: TargetFormat = SentenceTargets()

    def configure(self, config: Config, model: nn.Module) -> None:
        self._pipeline = pipeline_of(model)
        if self._pipeline:
            self.latency_note = "without tokenizing or pooling"
        has_pairs = len(config.data.text) == 2
        if config.data.unlabelled:
            self.metric = NEIGHBOURS if self.metric == AGREEMENT else self.metric
        elif has_pairs and config.metric in (None, "spearman"):
            self.metric, self.has_loss = "spearman", False
        elif has_pairs or self.metric == "spearman":
            raise InputError("metric: spearman takes two columns in data.text and a score, and verification takes one")
        if not config.data.text or self.metric == "verification":
            self.target_format = IdentityTargets()

    def setup(self, model: nn.Module, inputs: Any) -> None:
        with torch.no_grad():
            shape = forward(model, inputs)[0].shape
        if len(shape) != 2:
            raise InputError(
                f"An embedding is one vector for each text, but the model gives {tuple(shape)}. Pool in it"
            )

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        super().check(outputs, targets, classes)
        if self.metric == "spearman" and len(targets[:, 0].unique()) < 2:
            raise InputError("Spearman's correlation needs pairs whose scores differ, in each split that is scored")

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        return super().pseudo_labels(self.reduce(outputs, None))

    def reduce(self, outputs: list[Tensor], targets: Any) -> list[Tensor]:
        """Tokens' vectors come here unpooled only for a sample, which has no padding."""
        return self._pooled(outputs, torch.ones(outputs[0].shape[:2]))

    def statistics(self, predict: Predict, split: Split, rows: Tensor | None = None) -> list[Tensor]:
        if not self._pipeline:
            return super().statistics(predict, split, rows)
        return split.collect(lambda inputs, _: self._pooled(predict(inputs), inputs["attention_mask"]), rows)

    def label(self, predict: Predict, split: Split) -> tuple[Tensor, list[Tensor]]:
        statistics = self.statistics(predict, split)
        return self.pseudo_labels(statistics), statistics

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        if self.metric != "spearman":
            return super().score(outputs, targets)
        vectors = self.pseudo_labels(outputs).double()
        ranks = [_ranks(each) for each in ((vectors[::2] * vectors[1::2]).sum(1), targets[::2, 0])]
        return 100 * float(torch.corrcoef(torch.stack(ranks))[0, 1].nan_to_num(0))

    def other_scores(self, outputs: list[Tensor], original: list[Tensor], targets: Tensor) -> dict[str, float]:
        if self.metric != "spearman":
            return super().other_scores(outputs, original, targets)
        # A sentence that is in several pairs would be its own nearest neighbour.
        distinct = torch.tensor(list({number: row for row, number in enumerate(targets[:, 1].tolist())}.values()))
        kept = neighbours_kept(self.pseudo_labels(outputs)[distinct], self.pseudo_labels(original)[distinct])
        return {NEIGHBOURS: 100 * float(kept.mean())}

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        if self.metric != "spearman":
            return super().near_chance(outputs, targets)
        return self.score(outputs, targets) < _NEAR_CHANCE

    def standard_error(self, outputs: list[Tensor], targets: Tensor) -> float:
        if self.metric != "spearman":
            return super().standard_error(outputs, targets)
        return self._jackknife_error(outputs, targets, torch.arange(len(targets)) // 2)

    def _pooled(self, outputs: list[Tensor], attention_mask: Tensor) -> list[Tensor]:
        if self._pipeline and outputs[0].ndim == 3:
            return [self._pipeline.pool(outputs[0], attention_mask)]
        return outputs


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts - 1).double() / 2)[places]
