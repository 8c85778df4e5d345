"""Probes that choose how a model trains: its precision, and which of its modules are in training mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.models import adapter_of, forward
from automc.tasks import relative_error
from automc.trainers._cpu_kernels import fast_backward

_TOLERATED_SHIFT = 0.08
_TOLERATED_ROUNDING = 0.05
_ROWS_OF_A_VOCABULARY = 4096


def _batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """A context that restores each module's training or evaluation mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def freezing_tables(model: nn.Module) -> Iterator[None]:
    """A context in which the vocabulary's embeddings get no gradient.

    Updating them takes up to a quarter of a step, and moves the words that the data has away from those that it lacks.
    """
    tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding))
    frozen = [table for table in tables if len(table) >= _ROWS_OF_A_VOCABULARY and table.requires_grad]
    for table in frozen:
        table.requires_grad_(False)
    try:
        yield
    finally:
        for table in frozen:
            table.requires_grad_(True)


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """A context that restores the model's modes and buffers, and clears its gradients, so a probe needs no copy."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        with keeping_modes(model):
            yield
    finally:
        model.zero_grad()
        for module, name, buffer, value in buffers:
            buffer.data = value
            setattr(module, name, buffer)


@torch.no_grad()
def should_freeze_bn(model: nn.Module, inputs: Any) -> bool:
    """Whether the model's own batch statistics change its outputs too much to train with them.

    Small batches, or data unlike what the model was trained on, make it another function in training mode.
    """
    if not _batch_norms(model):
        return False
    with probing(model):
        stored = forward(model, inputs)
        for norm in _batch_norms(model):
            norm.train()
        return bool(relative_error(forward(model, inputs), stored) > _TOLERATED_SHIFT)


@torch.no_grad()
def set_training_mode(model: nn.Module, inputs: Any, frozen_norms: bool, dropout: bool) -> None:
    """A model that gives other outputs in training mode, as a YOLO does, stays out of it but for its norms."""
    with probing(model):
        wanted = [output.shape for output in forward(model.eval(), inputs)]
        found = [output.shape for output in forward(model.train(), inputs)]
    model.train(adapter_of(model).needs_training_mode or (dropout and found[: len(wanted)] == wanted))
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass otherwise.
            module.train()
    for norm in _batch_norms(model):
        norm.train(not frozen_norms)


def choose_autocast_dtype(model: nn.Module, inputs: Any, device: str) -> torch.dtype | None:
    """The type for mixed precision, or None to train in float32.

    Even on a CPU with the instructions for bfloat16, narrow layers can lose more in conversions than they gain. And
    its three digits are too few for some inputs, such as a year.
    """
    if device == "cuda":
        return _gpu_autocast_dtype(model, inputs)
    if not torch.cpu._is_avx512_bf16_supported():
        return None

    def step(bfloat16: bool) -> tuple[float, torch.Tensor]:
        torch.manual_seed(0)  # The same dropout each time.
        start = perf_counter()
        with torch.autocast("cpu", enabled=bfloat16), fast_backward(model, device):
            output = forward(model, inputs)[0].float()
        output.sum().backward()
        return perf_counter() - start, output.detach()

    with probing(model), torch.random.fork_rng([]):
        model.train()
        try:
            (plain, exact), (halved, rounded) = (_fastest(step(each), step(each)) for each in (False, True))
        except RuntimeError:  # Some operators have no bfloat16 kernel.
            return None
    if halved < 0.9 * plain and relative_error([rounded], [exact]) < _TOLERATED_ROUNDING:
        return torch.bfloat16
    return None


@torch.no_grad()
def _gpu_autocast_dtype(model: nn.Module, inputs: Any) -> torch.dtype | None:
    half = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    model, inputs = deepcopy(model).cuda().eval(), tree_map(Tensor.cuda, inputs)
    exact = forward(model, inputs)
    try:
        with torch.autocast("cuda", half):
            rounded = forward(model, inputs)
        return half if relative_error(rounded, exact) < _TOLERATED_ROUNDING else None
    except RuntimeError:  # An operator has no kernel for it, or rounding changed the number of detections.
        return None


def _fastest(*runs: tuple[float, torch.Tensor]) -> tuple[float, torch.Tensor]:
    return min(runs, key=lambda run: run[0])
