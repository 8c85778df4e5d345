"""Loss and metric."""

from automc.tasks._classification import Classification
from automc.tasks._custom import Custom
from automc.tasks._decoded_detection import DecodedDetection
from automc.tasks._embedding import Embedding
from automc.tasks._multilabel import Multilabel
from automc.tasks._regression import Regression
from automc.tasks._task import AGREEMENT, Task, relative_error
from automc.tasks._torchvision_detection import TorchvisionDetection

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "embedding": Embedding,
}
"""Those that need to know nothing of the model."""

__all__ = ["AGREEMENT", "TASKS", "Custom", "DecodedDetection", "Task", "TorchvisionDetection", "relative_error"]
