"""Activation checkpointing (Chen et al., 2016), applied from outside to the model's repeated blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

_LISTS = nn.Sequential | nn.ModuleList


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Gradient checkpointing: inside, the model's blocks keep only their inputs for the backward pass."""
    with ExitStack() as patches:
        for block in dict.fromkeys(_blocks(model)):
            block.forward = partial(_checkpointed, block, block.forward)
            patches.callback(delattr, block, "forward")
        yield


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost members of lists that are made of modules themselves."""
    for child in module.children():
        if inner := list(_blocks(child)):
            yield from inner
        elif isinstance(module, _LISTS) and not isinstance(child, nn.ModuleList) and "forward" not in vars(child):
            # A convolution's factors are one layer, and no block.
            first = None if hasattr(child, "kernel_size") else next(child.children(), None)
            # Work that overwrites its input cannot be done a second time.
            if first is not None and not getattr(first, "inplace", False):
                yield child


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(
        forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _without_statistics(block)), **kwargs
    )


@contextmanager
def _without_statistics(block: nn.Module) -> Iterator[None]:
    """Batch statistics must not count a batch twice."""
    with ExitStack() as undo:
        for norm in block.modules():
            if isinstance(norm, nn.modules.batchnorm._NormBase):
                undo.callback(setattr, norm, "momentum", norm.momentum)
                undo.callback(setattr, norm, "num_batches_tracked", norm.num_batches_tracked)
                norm.momentum, norm.num_batches_tracked = 0.0, None
        yield
