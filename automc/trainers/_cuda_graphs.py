"""CUDA graphs. A small model's kernels take Python far longer to launch than they take a GPU to run."""

import gc
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


class CudaGraph:
    """A function of a nest of tensors, whose kernels are captured once and then launched together.

    Its Python code does not run again. Each call overwrites the result of the last.
    """

    def __init__(self, function: Callable[[Any], Any], arguments: Any) -> None:
        self._arguments, self._form = tree_map_only(Tensor, Tensor.clone, arguments), _form(arguments)
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        gc.collect()  # Freeing an earlier graph would spoil the capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(self._arguments)  # cuDNN and cuBLAS cannot set a stream up during a capture.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._result = function(self._arguments)

    def takes(self, arguments: Any) -> bool:
        """Whether they have the shapes and types of those that were captured."""
        return bool(_form(arguments) == self._form)

    def __call__(self, arguments: Any) -> Any:
        torch._foreach_copy_(_tensors(self._arguments), _tensors(arguments))
        self._graph.replay()
        return self._result


def capture_if_static(function: Callable[[Any], Any], arguments: Any) -> CudaGraph | None:
    """None for a function that waits for the GPU, as one that branches on a tensor does, or draws on the CPU.

    It is called several times, and no other thread may use the GPU meanwhile.
    """
    if any(leaf is not None and not isinstance(leaf, Tensor) for leaf in tree_leaves(arguments)):
        return None
    function(arguments)  # A first call may fill a cache from the CPU.
    before, mode = _random_states(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        try:
            function(arguments)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return CudaGraph(function, arguments) if _random_states() == before else None
    except RuntimeError:
        return None


def _random_states() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return random.getstate(), bytes(np.asarray(key)), position, torch.get_rng_state().tolist()


def _form(nest: Any) -> Any:
    return tree_map(lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf, nest)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
