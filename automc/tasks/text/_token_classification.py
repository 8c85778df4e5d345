import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.config import Config
from automc.core import InputError
from automc.data import Split, with_length
from automc.data.text import UNTAGGED, TagTargets
from automc.models import adapter_of
from automc.tasks._task import Predict
from automc.tasks.text._per_token import IGNORED, PerTokenTask, ignoring, kl_divergence

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)|([BIES])()")
_NEAR_CHANCE = 10.0
_LEAST_ENTITY_SHARE = 0.1


def _tags(config: Config, model: nn.Module) -> tuple[str, ...]:
    return tuple(map(str, config.data.classes or adapter_of(model).class_names or ()))


class TokenClassification(PerTokenTask):
    """Tagging. The model's first output has logits for each token, and a word takes the tag of its first token."""

    target_format = TagTargets()
    logit_outputs = 1
    _entity_share = 1.0

    def text_format(self, config: Config, model: nn.Module) -> TagTargets:
        return TagTargets(_tags(config, model))

    def configure(self, config: Config, model: nn.Module) -> None:
        self._tags = _tags(config, model)
        if not self._tags:
            raise InputError("data.classes: list the tags, in the order of the model's outputs")
        self.target_format = TagTargets(self._tags)

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if outputs[0].ndim != 3 or outputs[0].shape[2] != len(self._tags):
            raise InputError(
                f"Token classification needs a logit for each token and each of the {len(self._tags)} tags, "
                f"but the model's output has the shape {tuple(outputs[0].shape)}"
            )

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:
        in_entities = torch.tensor([tag != "O" for tag in self._tags])[targets[targets != UNTAGGED]]
        if self.metric != "accuracy" and len(in_entities):
            self._entity_share = max(float(in_entities.float().mean()), _LEAST_ENTITY_SHARE)

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        return outputs[0].argmax(-1).masked_fill(outputs[0].amax(-1) == IGNORED, UNTAGGED)

    def label(self, predict: Predict, split: Split) -> tuple[Tensor, list[Tensor]]:
        statistics = self.statistics(predict, split)
        return self.pseudo_labels(statistics), statistics

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        targets = with_length(targets, outputs[0].shape[1], UNTAGGED).flatten()
        total = F.cross_entropy(outputs[0].float().flatten(0, 1), targets, ignore_index=UNTAGGED, reduction="sum")
        return total / (targets != UNTAGGED).sum().clamp_min(1)

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """The KL divergence for each word of an entity, since F1 counts only those, and most words are in none."""
        ours, theirs = outputs[0].float(), with_length(original[0].float(), outputs[0].shape[1])
        counted = ours[..., 0] != IGNORED
        return kl_divergence(ours[counted], theirs[counted], temperature) / self._entity_share

    def reduce(self, outputs: list[Tensor], targets: Tensor) -> list[Tensor]:
        return [ignoring(outputs[0], targets == UNTAGGED)]

    def score(self, statistics: list[Tensor], targets: Tensor) -> float:
        words = targets != UNTAGGED
        predicted, true = statistics[0].argmax(2)[words].numpy(), targets[words].numpy()
        if self.metric == "accuracy":
            return 100 * float((predicted == true).mean())
        sentences = words.nonzero()[:, 0].numpy()
        found, wanted = (_entities(each, sentences, self._tags) for each in (predicted, true))
        return 200 * len(found & wanted) / (len(found) + len(wanted)) if found or wanted else 100.0

    def near_chance(self, statistics: list[Tensor], targets: Tensor) -> bool:
        return self.score(statistics, targets) < _NEAR_CHANCE

    def standard_error(self, statistics: list[Tensor], targets: Tensor) -> float:
        return self._jackknife_error(statistics, targets, torch.arange(len(targets)))


def _entities(words: np.ndarray, sentences: np.ndarray, tags: tuple[str, ...]) -> set[tuple[int, int, str]]:
    """The first word, last word and type of each, as conlleval reads IOB, IOB2 and IOBES.

    A tag with no prefix, such as a part of speech, makes an entity of its word alone.
    """
    matches = [_PREFIXED.fullmatch(tag) for tag in tags]
    prefixes = np.array([match[1] or match[3] if match else "S" for match in matches])[words]
    types = np.array([match[2] or "" if match else tag for match, tag in zip(matches, tags, strict=True)])[words]
    inside = np.array([tag != "O" for tag in tags])[words]
    goes_on = inside[1:] & inside[:-1] & (types[1:] == types[:-1]) & (sentences[1:] == sentences[:-1])
    goes_on &= np.isin(prefixes[:-1], ("B", "I")) & np.isin(prefixes[1:], ("I", "E", "L"))
    firsts, lasts = np.flatnonzero(inside & ~np.r_[False, goes_on]), np.flatnonzero(inside & ~np.r_[goes_on, False])
    return set(zip(firsts.tolist(), lasts.tolist(), types[firsts].tolist(), strict=True))
