"""A batch's gradients: accumulated over its parts, and summed over the workers by DistributedDataParallel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from automc.trainers._batches import Batch
from automc.trainers._cuda_graphs import CudaGraph, capture_if_static


class _Loss(nn.Module):
    """A model and its loss as one module. DDP must see the forward pass, and a task calls the model in its own way."""

    def __init__(self, model: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        return self._loss(batch)


class Gradients:
    """Gives a model the gradients of the mean `loss` over a global batch of `batch_size` examples."""

    def __init__(
        self, model: nn.Module, loss: Callable[[Batch], Tensor], batch_size: int, scaler: torch.amp.GradScaler
    ) -> None:
        self._batch_size, self._scaler = batch_size, scaler
        self._workers = dist.get_world_size() if dist.is_initialized() else 1
        self._loss: nn.Module = _Loss(model, loss)
        self._parameters = list(model.parameters())
        self._graph: CudaGraph | None = None
        if self._workers > 1:
            # An auxiliary head may have no part in the loss.
            self._loss = DistributedDataParallel(self._loss, find_unused_parameters=True)
            # Only the first worker's batch statistics are kept. The argument's name differs between releases of torch.
            self._loss.broadcast_buffers = False

    def capture(self, batch: Batch, device: str) -> None:
        """From here on, batches of this one's shape go through a CUDA graph, if the loss allows one."""
        # Texts seldom have the same length twice.
        if self._workers > 1 or batch.token_mask is not None:
            return
        buffers = [(buffer, buffer.clone()) for buffer in self._loss.buffers()]
        fields = next(batch.parts(1, device)).fields
        self._graph = capture_if_static(partial(self._whole_batch, batch.size), fields, self._loss)
        # Batch statistics must not count these passes. The graph knows each buffer by its address.
        for buffer, value in buffers:
            buffer.data.copy_(value)

    def compute(self, batch: Batch, parts: int, device: str) -> float:
        """Returns this worker's share of the loss."""
        if self._graph and self._graph.takes(batch.fields):
            loss, gradients = self._graph(batch.fields)
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
            return float(loss)
        self._loss.zero_grad()
        total, left = 0.0, batch.size
        for part in batch.parts(parts, device):
            left -= part.size
            with self._without_reducing() if left else nullcontext():
                total += self._backward(part).item()
        return total

    def _backward(self, part: Batch) -> Tensor:
        loss = self._loss(part) * part.size / self._batch_size
        # DDP takes the mean over the workers, whose shares may differ in size.
        self._scaler.scale(loss * self._workers).backward()
        return loss.detach()

    def _whole_batch(self, size: int, fields: list[Any]) -> tuple[Tensor, list[Tensor | None]]:
        self._loss.zero_grad()
        return self._backward(Batch.of(fields, size)), [parameter.grad for parameter in self._parameters]

    def _without_reducing(self) -> AbstractContextManager[None]:
        return self._loss.no_sync() if isinstance(self._loss, DistributedDataParallel) else nullcontext()


def sum_over_workers(values: Sequence[float], device: str) -> list[float]:
    sums = torch.tensor(values, device=device)
    if dist.is_initialized():
        dist.all_reduce(sums)
    return sums.tolist()
