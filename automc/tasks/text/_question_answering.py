import re
import string
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import InputError
from automc.data import Split, with_length
from automc.data.text import AnswerTargets, Question
from automc.tasks._task import Predict
from automc.tasks.text._per_token import IGNORED, PerTokenTask, ignoring, kl_divergence

_LONGEST_ANSWER = 30
_NEAR_CHANCE = 15.0
_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class QuestionAnswering(PerTokenTask):
    """Extractive question answering, decoded as for BERT (Devlin et al., 2019) and scored as on SQuAD.

    The model's first two outputs have each token's logit of starting the answer, and of ending it.
    """

    target_format = AnswerTargets()
    logit_outputs = 2
    _may_abstain = False

    def check(self, outputs: list[Tensor], targets: Any, classes: int) -> None:
        if len(outputs) < 2 or outputs[0].ndim != 2 or outputs[0].shape != outputs[1].shape:
            raise InputError(
                "Question answering needs two outputs with a logit for each token, for the start and the end, "
                f"but the model's have the shapes {[tuple(output.shape) for output in outputs]}"
            )

    def adapt(self, outputs: list[Tensor], targets: Any) -> None:
        """Allows an empty answer only if some question has none, as on SQuAD 2.0."""
        self._may_abstain = any(not question.answers for question in targets["question"])

    def pseudo_labels(self, outputs: list[Tensor]) -> Any:
        """Placeholders of the right shapes, since an answer is text, which `label` takes from the split."""
        return {"question": [], "offsets": torch.zeros(*outputs[0].shape[:2], 2)}

    def label(self, predict: Predict, split: Split) -> tuple[Any, list[Tensor]]:
        statistics, targets = self.statistics(predict, split), split.targets
        answered = {each.number: replace(each, answers=(text,)) for each, text in self._answers(statistics, targets)}
        questions = np.array([answered[each.number] for each in targets["question"]], object)
        return targets | {"question": questions}, statistics

    def loss(self, outputs: list[Tensor], targets: Any) -> Tensor:
        starts, ends = self.reduce(outputs, targets)
        # A sample may have been cut before the answer.
        spans = targets["span"] * (targets["span"][:, 1:] < outputs[0].shape[1])
        return (F.cross_entropy(starts, spans[:, 0]) + F.cross_entropy(ends, spans[:, 1])) / 2

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        starts, ends = (
            kl_divergence(ours.float(), ignoring(theirs, ours == IGNORED), temperature)
            for ours, theirs in zip(outputs[:2], original[:2], strict=True)
        )
        return (starts + ends) / 2

    def reduce(self, outputs: list[Tensor], targets: Any) -> list[Tensor]:
        """The logits of the context, and of the first token, which stands for no answer."""
        outside = targets["offsets"][..., 0] < 0
        outside[:, 0] = False
        return [ignoring(logits, outside) for logits in outputs[:2]]

    def score(self, statistics: list[Tensor], targets: Any) -> float:
        return float(self._by_question(self.metric, statistics, targets).mean())

    def other_scores(self, statistics: list[Tensor], original: list[Tensor], targets: Any) -> dict[str, float]:
        other = "f1" if self.metric == "exact_match" else "exact_match"
        return {other: float(self._by_question(other, statistics, targets).mean())}

    def near_chance(self, statistics: list[Tensor], targets: Any) -> bool:
        return float(self._by_question("f1", statistics, targets).mean()) < _NEAR_CHANCE

    def standard_error(self, statistics: list[Tensor], targets: Any) -> float:
        scores = self._by_question(self.metric, statistics, targets)
        return float(scores.std() / len(scores) ** 0.5)

    def _by_question(self, metric: str, statistics: list[Tensor], targets: Any) -> np.ndarray:
        measure = _exact_match if metric == "exact_match" else _token_f1
        scores = []
        for question, answer in self._answers(statistics, targets):
            right = [words for words in map(_words, question.answers) if words] or [[]]
            scores.append(max(measure(_words(answer), words) for words in right))
        return 100 * np.array(scores)

    def _answers(self, statistics: list[Tensor], targets: Any) -> list[tuple[Question, str]]:
        """For each question, the span with the highest sum of logits in any of its windows."""
        starts, ends = statistics
        in_context = targets["offsets"][..., 0] >= 0
        ends_ahead = with_length(ignoring(ends, ~in_context), ends.shape[1] + _LONGEST_ANSWER - 1, IGNORED)
        best_ends, lengths = ends_ahead.unfold(1, _LONGEST_ANSWER, 1).max(2)
        sums, firsts = (ignoring(starts, ~in_context) + best_ends).max(1)
        rows = torch.arange(len(starts))
        lasts = firsts + lengths[rows, firsts]
        begins, stops = targets["offsets"][rows, firsts, 0].tolist(), targets["offsets"][rows, lasts, 1].tolist()
        span_sums, none_sums = sums.tolist(), (starts[:, 0] + ends[:, 0]).tolist()

        windows: dict[int, list[int]] = {}
        for row, question in enumerate(targets["question"]):
            windows.setdefault(question.number, []).append(row)
        answers = []
        for own in windows.values():
            best = max(own, key=span_sums.__getitem__)
            question = targets["question"][best]
            abstains = self._may_abstain and min(none_sums[row] for row in own) > span_sums[best]
            answers.append((question, "" if abstains else question.context[begins[best] : stops[best]]))
        return answers


def _words(text: str) -> list[str]:
    """The text's words, without case, punctuation or English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _exact_match(found: list[str], right: list[str]) -> float:
    return float(found == right)


def _token_f1(found: list[str], right: list[str]) -> float:
    shared = (Counter(found) & Counter(right)).total()
    return 2 * shared / (len(found) + len(right)) if found or right else 1.0
