import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from automc.config import Config
from automc.core import AutomcError, CustomTask, InputError
from automc.data import RawTargets, Split
from automc.models import call
from automc.tasks._task import Predict, Task, call_on_any_device, relative_error


class Custom(Task):
    """Adapts a user's `automc.Task` to the engine's interface."""

    out_of_100 = has_static_loss = False
    _unlabelled = _reads_texts = False

    def __init__(self, custom: CustomTask, batch_size: int) -> None:
        if not custom._has("score") and not custom._has("evaluate"):
            raise InputError(f"task: {type(custom).__name__} must define `score` or `evaluate`")
        self._custom, self._batch_size = custom, batch_size
        self.target_format = RawTargets(custom)
        self.metric, self.higher_is_better = str(custom.metric), bool(custom.higher_is_better)
        self.has_loss, self.can_estimate = custom._has("loss"), not custom._has("evaluate")
        self.own_training = custom.train if custom._has("train") else None

    @property
    def learns_from_labels(self) -> bool:
        return self.has_loss or self.own_training is not None

    def configure(self, config: Config, model: nn.Module) -> None:
        self._unlabelled, self._reads_texts = config.data.unlabelled, bool(config.data.text)

    def setup(self, model: nn.Module, inputs: Any) -> None:
        with torch.no_grad():
            leaves, self._nesting = tree_flatten(call(model, inputs))
        self._is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]
        outputs = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        self._per_token = [at for at, each in enumerate(outputs) if self._has_tokens(each, inputs)]

    def check(self, outputs: list[Tensor], targets: Any, classes: int) -> None:
        """Checks nothing: only the user's own code can tell whether the targets fit."""

    def pseudo_labels(self, outputs: list[Tensor]) -> Any:
        """The original's outputs, which the user's `score` gets as its targets where there are no labels."""
        return outputs

    def loss(self, outputs: list[Tensor], targets: Any) -> Tensor:
        return self._loss("loss", outputs[0].device, self._nested(outputs), _as_given(targets))

    def training_step(
        self, model: nn.Module, inputs: Any, targets: Any, features: Collection[str]
    ) -> tuple[list[Tensor], Tensor | None]:
        """Tokens' vectors are zero at padding, as in the teacher's cache, so that distillation learns nothing there."""
        outputs, loss = super().training_step(model, inputs, targets, features)
        for at in self._per_token:
            if self._has_tokens(outputs[at], inputs):
                outputs[at] = outputs[at].masked_fill(inputs["attention_mask"].unsqueeze(2) == 0, 0)
        return outputs, loss

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        if self._custom._has("divergence"):
            return self._loss("divergence", outputs[0].device, self._nested(outputs), self._nested(original))
        return relative_error(outputs, original)

    def score(self, outputs: list[Tensor], targets: Any) -> float:
        return self._number(
            "score", self._nested(outputs), self._nested(targets) if self._unlabelled else _as_given(targets)
        )

    def evaluate(self, predict: Predict, split: Split) -> tuple[float, list[Tensor]]:
        if self.can_estimate:
            return super().evaluate(predict, split)
        model = _FileModule(lambda inputs: self._nested(predict(inputs))).eval()
        return self._number("evaluate", model, split.loader(self._batch_size, False)), split.answered_by(predict)

    def near_chance(self, outputs: list[Tensor], targets: Any) -> bool:
        return False

    def standard_error(self, outputs: list[Tensor], targets: Any) -> float:
        """The jackknife's, or 0 where only the user's `evaluate` can score."""
        return self._jackknife_error(outputs, targets, torch.arange(len(outputs[0]))) if self.can_estimate else 0.0

    def _has_tokens(self, output: Tensor, inputs: Any) -> bool:
        return self._reads_texts and output.ndim == 3 and output.shape[:2] == inputs["attention_mask"].shape

    def _nested(self, outputs: list[Tensor]) -> Any:
        tensors = (output.float() if output.dtype in (torch.bfloat16, torch.float16) else output for output in outputs)
        return tree_unflatten([next(tensors) if is_tensor else None for is_tensor in self._is_tensor], self._nesting)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._custom, method)(*arguments)
        except Exception as error:
            raise InputError(f"The task's `{method}` raised {type(error).__name__}: {error}") from error

    def _loss(self, method: str, device: torch.device, *arguments: Any) -> Any:
        return call_on_any_device(self._call, device, method, *arguments)

    def _number(self, method: str, *arguments: Any) -> float:
        with torch.no_grad():
            found = self._call(method, *arguments)
        try:
            number = float(found)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The task's `{method}` must return one number, not {found!r:.80}") from None
        if not math.isfinite(number):
            raise AutomcError(f"The task's `{method}` returned {number}")
        return number


def _as_given(targets: Any) -> Any:
    """Targets that are not tensors are kept in arrays of objects."""
    return tree_map(lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, targets)


class _FileModule(nn.Module):
    """An exported file wrapped as a module, for a user's `evaluate`."""

    def __init__(self, predict: Callable[[Any], Any]) -> None:
        super().__init__()
        self._predict = predict
        # Such code often asks a model's first parameter for the device.
        self.marker = nn.Parameter(torch.zeros(()))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *kwargs.values()) if args else kwargs
        outputs = self._predict(tree_map_only(Tensor, Tensor.cpu, inputs))
        device = next(leaf.device for leaf in (*tree_leaves(inputs), self.marker) if isinstance(leaf, Tensor))
        return tree_map_only(Tensor, lambda output: output.to(device), outputs)
