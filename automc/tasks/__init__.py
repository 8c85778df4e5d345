"""Loss and metric."""

from automc.tasks._classification import Classification
from automc.tasks._task import Task

TASKS: dict[str, type[Task]] = {"classification": Classification}

__all__ = ["TASKS", "Task"]
