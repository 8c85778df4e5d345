from abc import ABC, abstractmethod

from torch import Tensor


class Task(ABC):
    """What a model is for. `outputs` are its tensors, in the order of its exported file's."""

    metric: str

    @abstractmethod
    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor: ...

    @abstractmethod
    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """How far outputs are from the original's. It is both the distillation loss and a steady guide."""

    @abstractmethod
    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        """Higher is better."""

    @abstractmethod
    def standard_error(self, score: float, examples: int) -> float: ...

    @abstractmethod
    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool: ...

    @abstractmethod
    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        """Raises InputError unless a model with such outputs can learn these targets."""
