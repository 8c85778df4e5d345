"""SOAP (Vyas et al., 2024): Adam in the eigenvectors of Shampoo's preconditioner.

Unlike theirs, each step is `lr` times as long as its weight, as in `Muon`, which also makes bias correction needless.
The eigenvectors are computed exactly, often at first and then seldom, and both moments are carried over to them.
"""

from collections.abc import Iterable
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

_MOMENTUM, _SQUARES_DECAY, _COVARIANCE_DECAY = 0.9, 0.95, 0.95
_EARLY_REFRESHES, _STEPS_FOR_A_REFRESH = (1, 3, 8, 20), 40
# A longer side, such as a vocabulary, is not rotated.
_LONGEST_SIDE = 2048
# The products of a side's length cubed that take as long as its eigenvectors.
_EIGENVECTOR_WORK = 10


def soap_work(weight: Tensor) -> float:
    """About the multiply-accumulates that a step spends on one weight."""
    sides = len(weight), prod(weight.shape[1:])
    return sum(3 * weight.numel() * side + _EIGENVECTOR_WORK * side**3 / _STEPS_FOR_A_REFRESH for side in sides)


class Soap(Optimizer):
    """For matrices and convolutions. It whitens a gradient's inputs and outputs, where Muon whitens only the fewer."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                gradient, state = weight.grad.flatten(1), self.state[weight]
                if not state:
                    state["moments"] = _Moments(gradient)
                update = state["moments"].update(gradient).reshape(weight.shape)
                update *= weight.norm().clamp_min(1e-3) / update.norm().clamp_min(1e-12)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


class _Moments:
    """One matrix's covariance and eigenvectors along each axis, and Adam's moments in those eigenvectors."""

    def __init__(self, gradient: Tensor) -> None:
        self._steps = 0
        self._mean, self._squares = torch.zeros_like(gradient), torch.zeros_like(gradient)
        sides = {axis: side for axis, side in enumerate(gradient.shape) if side <= _LONGEST_SIDE}
        self._covariances = {axis: gradient.new_zeros(side, side) for axis, side in sides.items()}
        self._bases = {axis: torch.eye(side).to(gradient) for axis, side in sides.items()}

    def update(self, gradient: Tensor) -> Tensor:
        """The direction of the next step."""
        self._steps += 1
        for axis, covariance in self._covariances.items():
            rows = gradient.movedim(axis, 0)
            covariance.addmm_(rows, rows.T, beta=_COVARIANCE_DECAY)
        if self._steps in _EARLY_REFRESHES or self._steps % _STEPS_FOR_A_REFRESH == 0:
            self._refresh()
        for axis, basis in self._bases.items():
            gradient = _along(axis, gradient, basis)
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._squares.lerp_(gradient.square(), 1 - _SQUARES_DECAY)
        update = self._mean * (self._squares + (1e-6 * self._squares.mean() + 1e-30)).rsqrt_()
        for axis, basis in self._bases.items():
            update = _along(axis, update, basis.T)
        return update

    def _refresh(self) -> None:
        for axis, covariance in self._covariances.items():
            basis = _eigenvectors(covariance)
            rotation = self._bases[axis].T @ basis
            self._mean = _along(axis, self._mean, rotation)
            self._squares = _along(axis, self._squares, rotation.square())
            self._bases[axis] = basis


def _along(axis: int, matrix: Tensor, basis: Tensor) -> Tensor:
    """The matrix with one axis in the coordinates of `basis`."""
    return matrix @ basis if axis else basis.T @ matrix


def _eigenvectors(covariance: Tensor) -> Tensor:
    # A dead channel leaves a row of zeros, and gradients may be of any size or, just before an error, not finite.
    scaled = (covariance / covariance.trace()).nan_to_num_(0, 0, 0)
    scaled.diagonal().add_(1e-9)
    try:
        basis = torch.linalg.eigh(scaled).eigenvectors
    except torch.linalg.LinAlgError:  # Many equal eigenvalues can defeat float32.
        basis = torch.linalg.eigh(scaled.double()).eigenvectors.to(scaled)
    basis = basis.contiguous()
    # Where eigenvalues are close, unlike CPUs find unlike vectors, and the workers' weights would drift apart.
    if dist.is_initialized():
        dist.broadcast(basis, 0)
    return basis
