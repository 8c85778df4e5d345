"""The values that each of ggml's types can hold, and the search for the scales that suit a block of weights."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

_NON_LINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
# Of sixteen levels, how far the largest weight may lie from the last one, as a share of it. Beyond 1 it is clipped.
_LEAST_REACH, _MOST_REACH, _REACHES = -0.12, 0.16, 8
# For a grid with an offset, the steps by which either end may be clipped.
_CLIPPED_STEPS = -0.3, 0.0, 0.3, 0.6
_GROUPS_IN_THE_CACHE = 1024
_TINY = 1e-30


@dataclass(frozen=True)
class Grid:
    """A ggml type's quantization grid. A weight is a level, times its group's scale, plus its group's offset."""

    levels: tuple[int, ...]
    group_size: int = 32
    has_offset: bool = False
    sub_scales: tuple[int, int] | None = None
    """Where a block has several groups, the range of the whole numbers that multiply its scale for each."""

    def nearest(self, values: Tensor) -> Tensor:
        """The nearest levels. `values` is overwritten."""
        lowest, highest = self.levels[0], self.levels[-1]
        values = values.clamp_(lowest, highest)
        if len(self.levels) == highest - lowest + 1:
            return values.round_()
        halves = values.sub_(lowest).mul_(2).int()
        return _levels_by_half(self.levels, values.device).index_select(0, halves.flatten()).view(values.shape)

    def codes(self, levels: Tensor) -> Tensor:
        """Each level's index among the grid's levels."""
        places = torch.zeros(self.levels[-1] - self.levels[0] + 1, dtype=torch.uint8)
        places[torch.tensor(self.levels) - self.levels[0]] = torch.arange(len(self.levels), dtype=torch.uint8)
        return places.to(levels.device).index_select(0, (levels - self.levels[0]).int().flatten()).view(levels.shape)


def _from(lowest: int, highest: int) -> tuple[int, ...]:
    return tuple(range(lowest, highest + 1))


GRIDS = {
    "Q4_0": Grid(_from(-8, 7)),
    "Q5_0": Grid(_from(-16, 15)),
    "Q8_0": Grid(_from(-127, 127)),
    "Q4_1": Grid(_from(0, 15), has_offset=True),
    "Q5_1": Grid(_from(0, 31), has_offset=True),
    "IQ4_NL": Grid(_NON_LINEAR),
    "IQ4_XS": Grid(_NON_LINEAR, sub_scales=(-32, 31)),
    "Q2_K": Grid(_from(0, 3), 16, has_offset=True, sub_scales=(0, 15)),
    "Q3_K": Grid(_from(-4, 3), 16, sub_scales=(-32, 31)),
    "Q4_K": Grid(_from(0, 15), has_offset=True, sub_scales=(0, 63)),
    "Q5_K": Grid(_from(0, 31), has_offset=True, sub_scales=(0, 63)),
    "Q6_K": Grid(_from(-32, 31), 16, sub_scales=(-128, 127)),
}


@dataclass(frozen=True)
class Scales:
    """The scales of one block in every row, as ggml stores them.

    They are [rows] for the block, and [groups, rows] within it.
    """

    scale: Tensor
    offset: Tensor
    sub_scales: Tensor
    sub_offsets: Tensor

    def of_groups(self, grid: Grid) -> tuple[Tensor, Tensor]:
        sign = -1 if grid.sub_scales else 1
        return self.scale * self.sub_scales, sign * self.offset * self.sub_offsets


def fit_scales(grid: Grid, block: Tensor, importance: Tensor) -> Scales:
    """The scales with the least squared error for a block of [columns, rows], given each column's importance."""
    search = _with_offsets if grid.has_offset else _without_offsets
    found = []
    for group, weights in zip(block.split(grid.group_size), importance.split(grid.group_size), strict=True):
        parts = [group] if group.is_cuda else group.split(_GROUPS_IN_THE_CACHE, 1)
        found.append(torch.cat([search(grid, part, weights / weights.sum()) for part in parts], 1))
    scales, offsets = torch.stack(found, 1)
    if grid.sub_scales is None:
        ones = torch.ones_like(scales)
        return Scales(scales[0].half().float(), offsets[0].half().float(), ones, ones)
    scale, sub_scales = _in_two_levels(scales, *grid.sub_scales)
    offset, sub_offsets = _in_two_levels(-offsets, *grid.sub_scales)
    return Scales(scale, offset, sub_scales, sub_offsets)


def reciprocal(scales: Tensor) -> Tensor:
    """1 / scale, but 0 for a scale of 0, which a group of zeros has."""
    return torch.where(scales.abs() > _TINY, 1 / scales, 0)


def _without_offsets(grid: Grid, group: Tensor, weights: Tensor) -> Tensor:
    """Puts the largest weight near either end of the grid, and refits each such scale by least squares."""
    reaches = torch.linspace(_LEAST_REACH, _MOST_REACH, _REACHES) * (16 / len(grid.levels)) ** 0.5 + 1
    ends = torch.cat([grid.levels[0] * reaches, grid.levels[-1] * reaches])
    if len(grid.levels) > 64:  # So fine a grid gains nothing that matters.
        ends = torch.tensor([float(grid.levels[0])])
    levels = grid.nearest(ends.to(group.device)[:, None, None] * (group * reciprocal(_largest(group))))
    products, squares = weights @ (levels * group), weights @ levels.square_()
    scales = products / squares.clamp_min(_TINY)
    best = scales.gather(0, (scales * products).max(0, keepdim=True).indices)
    return torch.cat([best, torch.zeros_like(best)])


def _with_offsets(grid: Grid, group: Tensor, weights: Tensor) -> Tensor:
    """Clips either end a little, and refits each such scale and offset by least squares."""
    top, low, high = grid.levels[-1], group.amin(0), group.amax(0)
    if grid.sub_scales:  # A K-quant's offset cannot be positive.
        low = low.clamp_max(0)
    clipped = torch.tensor(_CLIPPED_STEPS, device=group.device)
    below, above = torch.cartesian_prod(clipped, clipped).T[..., None, None]
    levels = grid.nearest(((top + below + above) * ((group - low) * reciprocal(high - low))).sub_(below))
    mean, mean_level = weights @ group, weights @ levels
    products, squares = weights @ (levels * group), weights @ levels.square_()
    scales = (products - mean * mean_level) / (squares - mean_level**2).clamp_min(1e-4)
    offsets = mean - scales * mean_level
    if grid.sub_scales:
        scales = torch.where(offsets > 0, products / squares.clamp_min(_TINY), scales).clamp_min(0)
        offsets = offsets.clamp_max(0)
    best = (scales * products + offsets * mean).max(0, keepdim=True).indices
    return torch.cat([scales.gather(0, best), offsets.gather(0, best)])


def _in_two_levels(values: Tensor, lowest: int, highest: int) -> tuple[Tensor, Tensor]:
    """A float16 for each column, and the whole numbers that it is multiplied by."""
    scale = (_largest(values) / (lowest or highest)).half().float()
    return scale, (values * reciprocal(scale)).round().clamp(lowest, highest)


def _largest(values: Tensor) -> Tensor:
    """Each column's value of the largest magnitude, with its sign."""
    low, high = values.amin(0), values.amax(0)
    return torch.where(high > -low, high, low)


@cache
def _levels_by_half(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """Midpoints between levels are multiples of a half, so each half-step has one nearest level."""
    values = torch.tensor(levels, dtype=torch.float32)
    centres = torch.arange(levels[0], levels[-1] + 0.5, 0.5) + 0.25
    return values[(centres[:, None] - values).abs().argmin(1)].to(device)
