"""Fits low-rank factors to a convolution.

This is the spatial separation of Jaderberg et al. (2014), by a singular value decomposition as in Tai et al. (2016).
Unlike theirs, it minimises the error of the outputs, and not that of the weights.
"""

from collections.abc import Callable, Mapping
from math import ceil

import torch
from torch import Tensor, nn

from automc.policies._factors import factor_names, product, split_layers
from automc.policies.pruning import damping_of

_SELECTION_STEPS = 4


class Factoriser:
    """The factors of a model that is being refitted.

    Meanwhile its layers hold their products, so that each makes up for those before it.
    """

    def __init__(
        self,
        model: nn.Module,
        ranks: Mapping[str, int],
        rounded: Callable[[str, Tensor, Tensor, Tensor], Tensor],
        trained: Mapping[str, Tensor],
    ) -> None:
        """`rounded` gives a factor as it will be stored. A layer takes its vertical filters from those `trained`."""
        self._model, self._ranks, self._rounded, self._trained = model, ranks, rounded, trained
        self._weights: dict[str, Tensor] = {}

    def truncate(self, name: str, weight: Tensor, gains: Tensor, patches: Tensor) -> Tensor:
        """The product of the factors whose outputs, times `gains`, are nearest for these centred inputs."""
        rank, fit, (first, second) = self._ranks[name], _Fit(weight, gains, patches), factor_names(name)
        trained = self._trained.get(name)
        if trained is not None and len(trained) >= rank:
            vertical = fit.most_useful(trained, rank)
        else:
            vertical = fit.best_vertical(rank)
        vertical = self._rounded(first, vertical, torch.ones(rank), fit.columns)
        between = fit.between(vertical)
        horizontal = self._rounded(second, fit.best_horizontal(vertical, between), gains, between)
        self._weights |= {first: vertical, second: horizontal}
        return product(vertical, horizontal)

    @torch.no_grad()
    def finish(self) -> None:
        for name in self._ranks:
            if factor_names(name)[0] not in self._weights:  # The refit never saw this layer run.
                weight = self._model.get_parameter(f"{name}.weight")
                self.truncate(name, weight, torch.ones(len(weight)), torch.zeros(1, weight[0].numel()))
        split_layers(self._model, self._ranks)
        for name, factor in self._weights.items():
            self._model.get_parameter(f"{name}.weight").copy_(factor)


class _Fit:
    """The least-squares problem of one layer's factors."""

    def __init__(self, weight: Tensor, gains: Tensor, patches: Tensor) -> None:
        self._outputs, self._inputs, self._height, self._width = weight.shape
        self._filters, self._gains = weight.flatten(1, 2), gains
        self._taps, self._wanted = patches.reshape(len(patches), -1, self._width), patches @ weight.flatten(1).T
        self.columns = self._taps.transpose(1, 2).flatten(0, 1)
        """What a vertical filter reads."""
        self._damping = damping_of(patches.square().sum(0).mean(), *patches.shape)

    def best_vertical(self, rank: int) -> Tensor:
        """They are exact if the inputs' covariance is a Kronecker product, of a column's and a row's."""
        columns, rows, length = self.columns, self._taps.flatten(0, 1), self._inputs * self._height
        of_a_column = columns.T @ columns / self._width + self._damping * torch.eye(length)
        of_a_row = rows.T @ rows / length + self._damping * torch.eye(self._width)
        whitened = self._filters * self._gains[:, None, None] @ torch.linalg.cholesky(of_a_row)
        root = torch.linalg.cholesky(of_a_column).T
        matrix = root @ whitened.transpose(0, 1).flatten(1)
        directions = torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -rank:]
        # A rotation gives all the channels between the factors a like range, which rounding needs.
        rotation = torch.linalg.qr(torch.randn(rank, rank, generator=torch.Generator().manual_seed(0))).Q
        basis = torch.linalg.qr(torch.linalg.solve_triangular(root, directions, upper=True)).Q @ rotation
        return basis.T.reshape(rank, self._inputs, self._height, 1)

    def most_useful(self, vertical: Tensor, rank: int) -> Tensor:
        """Drops the filters that the others best make up for (Optimal Brain Surgeon)."""
        step = ceil((len(vertical) - rank) / _SELECTION_STEPS)
        while (count := len(vertical)) > rank:
            gram, right = self._normal_equations(vertical, self.between(vertical))
            inverse = torch.linalg.inv(gram)
            taps = (inverse @ right * self._gains).view(count, self._width, -1)
            blocks = inverse.view(count, self._width, count, self._width).diagonal(dim1=0, dim2=2).movedim(-1, 0)
            losses = (taps * torch.linalg.solve(blocks, taps)).sum((1, 2))
            vertical = vertical[losses.topk(max(count - step, rank)).indices.sort().values]
        return vertical

    def between(self, vertical: Tensor) -> Tensor:
        """What a horizontal filter reads."""
        return torch.einsum("naw,ra->nrw", self._taps, vertical.flatten(1)).flatten(1)

    def best_horizontal(self, vertical: Tensor, between: Tensor) -> Tensor:
        solution = torch.linalg.solve(*self._normal_equations(vertical, between))
        return solution.T.float().reshape(self._outputs, len(vertical), 1, self._width)

    def _normal_equations(self, vertical: Tensor, between: Tensor) -> tuple[Tensor, Tensor]:
        basis = vertical.flatten(1)
        gram = (between.T @ between + self._damping * torch.kron(basis @ basis.T, torch.eye(self._width))).double()
        # Rounded filters, or those that have lost inputs, need not be independent.
        gram.diagonal().add_(1e-6 * gram.diagonal().mean())
        projected = torch.einsum("oaw,ra->rwo", self._filters, basis).flatten(0, 1)
        return gram, (between.T @ self._wanted + self._damping * projected).double()
