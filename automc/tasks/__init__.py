"""Tasks: a model's targets, loss and metric. The registry of the built-in ones is `automc.core.TASKS`."""

from automc.core import AGREEMENT, TASKS
from automc.models import ModelAdapter, TorchvisionDetectorAdapter, UltralyticsAdapter
from automc.tasks._classification import Classification
from automc.tasks._custom import Custom
from automc.tasks._decoded_detection import DecodedDetection
from automc.tasks._language_model import LanguageModelling, ScoredText, TokenScores, scored_positions
from automc.tasks._task import Task, relative_error
from automc.tasks._torchvision_detection import TorchvisionDetection
from automc.tasks._yolo_detection import YoloDetection
from automc.tasks.text._sentence_embedding import SentenceEmbedding

FAMILY_TASKS: dict[type[ModelAdapter], type[Task]] = {
    TorchvisionDetectorAdapter: TorchvisionDetection,
    UltralyticsAdapter: YoloDetection,
}
"""The families of models that have a task of their own, in place of the one that they imply."""

__all__ = [
    "AGREEMENT",
    "FAMILY_TASKS",
    "TASKS",
    "Classification",
    "Custom",
    "DecodedDetection",
    "LanguageModelling",
    "ScoredText",
    "SentenceEmbedding",
    "Task",
    "TokenScores",
    "TorchvisionDetection",
    "YoloDetection",
    "relative_error",
    "scored_positions",
]
