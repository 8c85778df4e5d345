from typing import Any


class CustomTask:
    """The base class for a loss and a metric of your own, public as `automc.Task`.

    Write `score` or `evaluate`. Write `loss` or `train` too, unless imitating the original is all the training needs.
    `outputs` are nested as the model returns them, and `targets` as the data gives them.
    """

    metric: str = "score"
    """Its name, in the report."""
    higher_is_better: bool = True

    def loss(self, outputs: Any, targets: Any) -> Any:
        """A batch's mean loss, as a tensor."""
        raise NotImplementedError

    def score(self, outputs: Any, targets: Any) -> float:
        """The metric, over all the examples given."""
        raise NotImplementedError

    def divergence(self, outputs: Any, original: Any) -> Any:
        """How far a batch's outputs are from the original's, as a tensor. By default, their relative squared error."""
        raise NotImplementedError

    def train(self, model: Any, loader: Any) -> None:
        """Trains the model, in place of automc's loop.

        It is called again and again, and is cut short when the time is up.
        """
        raise NotImplementedError

    def evaluate(self, model: Any, loader: Any) -> float:
        """Scores the model, in place of `score`. `model` is called like the original, and runs the exported file."""
        raise NotImplementedError

    def unpack(self, batch: Any) -> Any:
        """The model's inputs and the targets, from one of the data's batches or items."""
        return batch

    def _has(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(CustomTask, method)

    @property
    def uses_loaders(self) -> bool:
        return self._has("train") or self._has("evaluate")
