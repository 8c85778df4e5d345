"""The optimizers, and their default learning rates."""

from collections.abc import Iterable
from functools import cache
from itertools import cycle
from math import prod, sqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from automc.trainers._cuda_graphs import CudaGraph

LEARNING_RATES = {"muon": (0.004, 0.01), "sgd": (0.003, 0.03), "adam": (3e-4, 3e-3), "adamw": (3e-4, 3e-3)}
"""The range that is searched for each optimizer, unless `train.lr` says otherwise."""

_MOMENTUM = 0.9
_NEWTON_SCHULZ_STEPS = 4
_ADAM_BESIDE_MUON = 0.3
_STREAMS = 8


def default_rate(name: str) -> float:
    """The geometric middle of the optimizer's range."""
    return sqrt(prod(LEARNING_RATES[name]))


def make_optimizers(name: str, model: nn.Module, lr: float, weight_decay: float) -> list[Optimizer]:
    """Muon takes only matrices, so it comes with AdamW for the other parameters."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name == "sgd":
        sgd = torch.optim.SGD(parameters, lr, _MOMENTUM, weight_decay=weight_decay, nesterov=True, fused=True)
        # The fused kernel leaves these uninitialised if loss scaling skips the first step.
        for parameter in parameters:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [sgd]
    optimizers: list[Optimizer] = []
    if name == "muon":
        if matrices := [parameter for parameter in parameters if _is_matrix(parameter)]:
            optimizers.append(Muon(matrices, lr, weight_decay))
        parameters, lr = [parameter for parameter in parameters if not _is_matrix(parameter)], lr * _ADAM_BESIDE_MUON
    if parameters:
        adam = torch.optim.Adam if name == "adam" else torch.optim.AdamW
        optimizers.append(adam(parameters, lr, weight_decay=weight_decay, fused=True))
    return optimizers


def choose_optimizer(model: nn.Module, macs: int, batch_size: int) -> str:
    """Muon learns more from each batch. It is chosen where its own work is small beside the batch's, as in CNNs."""
    matrices = [parameter.flatten(1) for parameter in model.parameters() if _is_matrix(parameter)]
    work = sum(3 * _NEWTON_SCHULZ_STEPS * matrix.numel() * min(matrix.shape) for matrix in matrices)
    return "muon" if matrices and work < macs * batch_size else "adamw"


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) > 1


class Muon(Optimizer):
    """Momentum whose update is made orthogonal (Jordan et al., 2024).

    Unlike `torch.optim.Muon` it takes convolutions and stays in float32, which CPUs need. Each step is `lr` times as
    long as its weight, so one rate suits pretrained layers of any scale.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self._graph: CudaGraph | None = None

    @torch.no_grad()
    def capture(self) -> None:
        """From here on, a step in which every weight has a gradient goes through a CUDA graph."""
        (group,) = self.param_groups
        self._graph = CudaGraph(_updates_side_by_side, [(weight, weight) for weight in group["params"]])

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients, momenta = [weight.grad for weight in weights], [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_mul_(momenta, _MOMENTUM)
        torch._foreach_add_(momenta, gradients)
        pairs = list(zip(weights, torch._foreach_add(gradients, momenta, alpha=_MOMENTUM), strict=True))
        updates = self._updates(pairs)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, updates, alpha=group["lr"])

    def _updates(self, pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        if self._graph and self._graph.takes(pairs):
            return list(self._graph(pairs))
        return [_update(*pair) for pair in pairs]


def _update(weight: Tensor, direction: Tensor) -> Tensor:
    """The direction made orthogonal, with the weight's length and layout."""
    update = _orthogonal(direction.flatten(1)).reshape(weight.shape)
    length = weight.norm().clamp_min(1e-3) / update.norm().clamp_min(1e-12)
    return torch.mul(update, length, out=torch.empty_like(weight))


def _updates_side_by_side(pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """On several CUDA streams, since one layer's products are too small to fill a GPU."""
    main, streams, updates = torch.cuda.current_stream(), _streams(pairs[0][0].device)[: len(pairs)], []
    for stream in streams:
        stream.wait_stream(main)
    for pair, stream in zip(pairs, cycle(streams)):
        with torch.cuda.stream(stream):
            updates.append(_update(*pair))
    for stream in streams:
        main.wait_stream(stream)
    return updates


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """The same each time, since cuBLAS keeps a workspace for each."""
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]


def _orthogonal(matrix: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-20)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
