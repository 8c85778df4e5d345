"""The built-in tasks. They are listed here by reference, so that a config can be checked without importing torch."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from automc.core._errors import InputError

AGREEMENT = "agreement"
"""The metric for data without labels, whose targets are the original model's own predictions."""
LANGUAGE_MODEL = "language_model"


@dataclass(frozen=True)
class TaskEntry:
    """A task's name in the config, the class that implements it, and its metrics, of which the first is the default."""

    name: str
    reference: str
    metrics: tuple[str, ...]

    def __call__(self, metric: str | None = None) -> Any:
        """Imports the class, and makes the task."""
        return resolve_name(self.reference)(self.choose_metric(metric))

    def choose_metric(self, metric: str | None) -> str:
        if metric not in (None, AGREEMENT, *self.metrics):
            raise InputError(f"metric: {self.name} takes {', '.join(self.metrics)}, not {metric}")
        return metric or self.metrics[0]


_ENTRIES = (
    TaskEntry("classification", "automc.tasks._classification:Classification", ("accuracy", "f1", "auc")),
    TaskEntry("multilabel", "automc.tasks._multilabel:Multilabel", ("map", "f1", "auc")),
    TaskEntry("regression", "automc.tasks._regression:Regression", ("r2",)),
    TaskEntry("detection", "automc.tasks._decoded_detection:DecodedDetection", ("map", "map50")),
    TaskEntry("segmentation", "automc.tasks._segmentation:Segmentation", ("miou",)),
    TaskEntry("embedding", "automc.tasks._embedding:Embedding", ("verification", "spearman", "neighbours")),
    TaskEntry("reranking", "automc.tasks.text._reranking:Reranking", ("ndcg",)),
    TaskEntry(
        "token_classification", "automc.tasks.text._token_classification:TokenClassification", ("f1", "accuracy")
    ),
    TaskEntry("question_answering", "automc.tasks.text._question_answering:QuestionAnswering", ("f1", "exact_match")),
    TaskEntry(LANGUAGE_MODEL, "automc.tasks._language_model:LanguageModelling", ("perplexity", "kl")),
)
TASKS = {entry.name: entry for entry in _ENTRIES}
