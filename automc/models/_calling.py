from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def forward(model: nn.Module, inputs: Any, features: Iterable[str] = ()) -> list[Tensor]:
    """Calls a model on a batch: a mapping gives keyword arguments, and a sequence positional ones.

    The outputs come as one flat list, as they do from an exported file. Those of the modules in `features` follow.
    """
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        for name in features:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(out)))
        if isinstance(inputs, Mapping):
            outputs = model(**inputs)
        else:
            outputs = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)] + seen
