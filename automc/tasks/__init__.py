"""Loss and metric."""

from automc.tasks._classification import Classification
from automc.tasks._multilabel import Multilabel
from automc.tasks._regression import Regression
from automc.tasks._task import AGREEMENT, Task

TASKS: dict[str, type[Task]] = {"classification": Classification, "multilabel": Multilabel, "regression": Regression}

__all__ = ["AGREEMENT", "TASKS", "Task"]
