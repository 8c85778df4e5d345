from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from automc.models._detectors import dense_outputs, detections, is_detector


def call(model: nn.Module, inputs: Any) -> Any:
    """A mapping gives keyword arguments, and a sequence positional ones."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def forward(model: nn.Module, inputs: Any, features: Iterable[str] = ()) -> list[Tensor]:
    """A model's outputs for a batch, as one flat list. Those of the modules in `features` follow."""
    with watching(model, features) as seen:
        outputs = dense_outputs(model, inputs) if is_detector(model) else call(model, inputs)
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)] + list(seen.values())


def predict(model: nn.Module, inputs: Any) -> list[Tensor]:
    """What the model's file gives: the same, except that one of torchvision's detectors goes on to choose its boxes."""
    return detections(model, inputs) if is_detector(model) else forward(model, inputs)


def input_names(batch: Any) -> list[str]:
    """Those in an exported file."""
    if isinstance(batch, Mapping) and all(isinstance(each, Tensor) for each in batch.values()):
        return list(batch)
    return _numbered("input", len(tree_leaves(batch)))


def output_names(model: nn.Module, count: int, shipped: bool) -> list[str]:
    return ["boxes", "scores", "labels"] if shipped and is_detector(model) else _numbered("output", count)


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


@contextmanager
def watching(model: nn.Module, modules: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Yields what each of the modules has last returned."""
    seen: dict[str, Tensor] = {}

    def note(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        seen[name] = output

    with ExitStack() as hooks:
        for name in modules:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(note, name)))
        yield seen
