"""Rounds a matrix to one of ggml's types, and has the weights that are not yet rounded make up for each error.

This is GPTQ (Frantar et al., 2023), in the form of QuIP's LDLQ (Chee et al., 2023), which needs no inverse. ggml's
blocks are visited whole, in order of their energy, and a block's scales are fitted only when its turn comes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from automc.core import F16, GGML_TYPES
from automc.policies.gguf._grids import GRIDS, Scales, fit_scales, reciprocal
from automc.runtimes.gguf import Blocks, as_f16, pack

_WEIGHTS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Feedback:
    """A Hessian, factored for rounding its columns in one order."""

    order: Tensor
    shares: Tensor
    """How much of each earlier column's error each column takes up, in that order: strictly lower triangular."""
    importance: Tensor
    """What a squared error in each column still costs after that, in that order."""

    @classmethod
    def of(cls, hessian: Tensor, block_sizes: Iterable[int]) -> "Feedback":
        """The order keeps together the blocks of each of these sizes."""
        order, inner = torch.arange(len(hessian), device=hessian.device), 1
        for size in sorted({*block_sizes, len(hessian)}):
            parts = order.view(-1, size // inner, inner)
            ranks = hessian.diagonal()[parts].sum(2).argsort(dim=1, descending=True)
            order, inner = parts.take_along_dim(ranks[..., None], 1).flatten(), size
        backwards = order.flip(0)
        factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards], upper=True).flip(0, 1)
        pivots = factor.diagonal().clone()
        return cls(order, factor.div_(pivots[:, None]).tril_(-1), pivots.square())


def quantize_matrix(weight: Tensor, type_name: str, feedback: Feedback) -> tuple[Tensor, Tensor]:
    """The bytes of each row, and its error under the Hessian. `feedback` must keep the type's blocks together."""
    if type_name == F16:
        return as_f16(weight), torch.zeros(len(weight))
    chunks = weight.split(max(_WEIGHTS_AT_ONCE // weight.shape[1], 1))
    packed, errors = zip(*(_quantize_rows(rows.float(), type_name, feedback) for rows in chunks), strict=True)
    return torch.cat(packed).cpu(), torch.cat(errors).cpu()


def _quantize_rows(weight: Tensor, type_name: str, feedback: Feedback) -> tuple[Tensor, Tensor]:
    grid, size, order, shares = GRIDS[type_name], GGML_TYPES[type_name].block_size, feedback.order, feedback.shares
    original = weight.T[order]
    errors, levels, cost = torch.zeros_like(original), torch.empty_like(original), weight.new_zeros(len(weight))
    fitted: dict[int, Scales] = {}
    for start in range(0, len(original), size):
        block = slice(start, start + size)
        wanted = torch.addmm(original[block], shares[block, :start], errors[:start])
        places = order[block] % size
        unsorted = places.argsort()
        scales = fit_scales(grid, wanted[unsorted], feedback.importance[block][unsorted])
        fitted[int(order[start]) // size] = scales
        scale, offset = (each[places // grid.group_size] for each in scales.of_groups(grid))
        # Without the offset, a column takes the fewest calls, and calls are what this loop's time goes on.
        wanted -= offset
        columns = zip(wanted, original[block] - offset, scale, reciprocal(scale), shares[block, block], strict=True)
        own_errors, own_levels = errors[block], levels[block]
        for at, (column, target, step, inverse, share) in enumerate(columns):
            column.addmv_(own_errors[:at].T, share[:at])
            own_levels[at] = level = grid.nearest(column * inverse)
            torch.addcmul(target, level, step, value=-1, out=own_errors[at])
        cost += feedback.importance[block] @ wanted.sub_(own_levels * scale).square_()

    def gathered(field: str) -> Tensor:
        """One field of the scales, with a row for each block, in the file's order."""
        values = torch.stack([getattr(fitted[index], field) for index in range(len(fitted))])
        return values.movedim(-1, 0).flatten(0, 1)

    codes = grid.codes(levels)[order.argsort()].T.reshape(-1, size)
    sub_scales, sub_offsets = gathered("sub_scales").int(), gathered("sub_offsets").int()
    blocks = Blocks(codes, gathered("scale"), gathered("offset"), sub_scales, sub_offsets)
    return pack(type_name, blocks).view(len(weight), -1), cost
