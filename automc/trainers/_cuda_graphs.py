"""CUDA graphs. A small model's kernels take Python far longer to launch than they take a GPU to run."""

import gc
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


class CudaGraph:
    """A function of a nest of tensors, whose kernels are captured once and then launched together.

    Its Python code does not run again. Each call overwrites the result of the last.
    """

    def __init__(self, function: Callable[[Any], Any], arguments: Any) -> None:
        self._arguments, self._form = tree_map_only(Tensor, Tensor.clone, arguments), _form(arguments)
        self._graph = torch.cuda.CUDAGraph()
        gc.collect()  # Freeing an earlier graph would spoil the capture.
        with _on_the_capture_stream() as stream:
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


def capture_if_static(function: Callable[[Any], Any], arguments: Any, model: nn.Module) -> CudaGraph | None:
    """None for a function that waits for the GPU, draws on the CPU, or changes what the `model` holds in Python.

    A branch on a tensor waits. The function is called several times, and no other thread may use the GPU meanwhile.
    """
    if any(leaf is not None and not isinstance(leaf, Tensor) for leaf in tree_leaves(arguments)):
        return None
    with _on_the_capture_stream():
        function(arguments)  # A first call may fill a cache from the CPU.
    before = _random_states(), _python_state(model)
    try:
        with _on_the_capture_stream(), _refusing_to_wait():
            function(arguments)
    except RuntimeError:
        return None
    if (_random_states(), _python_state(model)) != before:
        return None
    try:
        return CudaGraph(function, arguments)
    except RuntimeError:
        # In older releases of torch, the GPU's generator draws nothing until some capture has ended well.
        CudaGraph(Tensor.neg, torch.zeros(1, device="cuda"))
        return None


@contextmanager
def _on_the_capture_stream() -> Iterator[torch.cuda.Stream]:
    """The default stream cannot be captured. Autograd remembers where a model last ran, so all calls share one."""
    main = torch.cuda.current_stream()
    stream = _capture_stream(main.device)
    stream.wait_stream(main)
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        main.wait_stream(stream)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _random_states() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return random.getstate(), bytes(np.asarray(key)), position, torch.get_rng_state().tolist()


def _python_state(model: nn.Module) -> tuple[Any, ...]:
    """The modules' numbers, such as a count of steps, and the buffers' addresses, which a new tensor would change."""
    numbers = [each for module in model.modules() for each in vars(module).values() if isinstance(each, int | float)]
    return numbers, [buffer.data_ptr() for buffer in model.buffers()]


def _form(nest: Any) -> Any:
    return tree_map(lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf, nest)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
