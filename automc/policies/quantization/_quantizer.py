"""What one layer's weights and input become in the file, computed so that training can pass through it.

Scales are learned as in Esser et al. (LSQ, 2020), but as logarithms, so that one learning rate suits them all.
A codebook is that of Han et al. (Deep Compression, 2016), but its weights may change centroid as they train, and each
centroid is an int8 value, so that the layer still runs in int8.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.core import FLOAT_BITS, INT8, LayerPolicy, Scheme
from automc.runtimes import WEIGHT_LEVELS, InputGrid, QuantizedWeight

_CLIPPINGS = torch.linspace(0.2, 1.0, 9).tolist()
_LLOYD_STEPS = 6
# The outermost centroids start short of the int8 limit, so that they can move both ways.
_CENTROID_REACH = 0.85
_MOST_INPUT_VALUES = 100_000


def _round(values: Tensor) -> Tensor:
    return values + (values.round() - values).detach()


def _uniform_levels(bits: int, device: torch.device | str = "cpu") -> Tensor:
    """Odd numbers where they fit: without a zero, four levels lie evenly about it."""
    if 2**bits <= WEIGHT_LEVELS:
        return torch.arange(1 - 2**bits, 2**bits, 2.0, device=device)
    return torch.arange(-WEIGHT_LEVELS, WEIGHT_LEVELS + 1.0, device=device)[: 2**bits]


def midpoints(levels: Tensor) -> Tensor:
    return (levels[1:] + levels[:-1]).detach() / 2


class Quantizer(nn.Module):
    """Fake quantization and sparsity for one layer, which keeps the unrounded weights that train.

    A weight is mask × scale × level, and its code is its level's index. A scale serves a group of weights, an output
    or the whole tensor. Saved models call a scale a step, and the input's zero point `input_zero`.
    """

    mask: Tensor | None
    input_zero: Tensor
    input_scales: Tensor | None
    """Only where the inputs are very uneven: the layer then takes them times these, and its weights divided by them."""

    def __init__(self, weight: Tensor, layer: LayerPolicy, scheme: Scheme) -> None:
        super().__init__()
        self.layer, self.scheme = layer, scheme
        self._rows, self._columns = weight.flatten(1).shape
        self._group_size = (
            min(scheme.granularity, self._columns) if isinstance(scheme.granularity, int) else self._columns
        )
        self.register_buffer("mask", torch.ones_like(weight, dtype=torch.bool) if layer.sparsity else None)
        self.register_buffer("input_scales", None)
        self.centroids: nn.Parameter | None = None
        if self.rounds_weights:
            groups = self._rows * -(-self._columns // self._group_size)
            self.log_steps = nn.Parameter(torch.zeros(1 if scheme.granularity == "tensor" else groups))
            # With more bits than this, every int8 level is in use already.
            if scheme.quantize == "codebook" and 2**layer.bits <= WEIGHT_LEVELS:
                self.centroids = nn.Parameter(torch.linspace(-_CENTROID_REACH, _CENTROID_REACH, 2**layer.bits))
        if self.rounds_input:
            self.log_input_step = nn.Parameter(torch.zeros(()))
            self.register_buffer("input_zero", torch.zeros(()))

    @property
    def rounds_weights(self) -> bool:
        return self.layer.bits != FLOAT_BITS

    @property
    def rounds_input(self) -> bool:
        """Eight bits lose too little to be worth simulating."""
        return self.layer.activation_bits < INT8

    def extra_repr(self) -> str:
        return f"bits={self.layer.bits}, activation_bits={self.layer.activation_bits}, sparsity={self.layer.sparsity}"

    def levels(self) -> Tensor:
        """Whole numbers, ascending."""
        if self.centroids is None:
            return _uniform_levels(self.layer.bits, self.log_steps.device).to(self.log_steps)
        return _round(WEIGHT_LEVELS * self.centroids.sort().values).clamp(-WEIGHT_LEVELS, WEIGHT_LEVELS)

    def scales(self) -> Tensor:
        """Broadcasts over the weights, taken as a row for each output."""
        scales = self.log_steps.exp()[:, None]
        if self._group_size < self._columns:
            scales = scales.view(self._rows, -1).repeat_interleave(self._group_size, 1)[:, : self._columns]
        return scales if self.input_scales is None else scales * self._column_scales()

    def equalise(self, weight: Tensor, sizes: Tensor) -> None:
        """Gives each input channel a scale, as SmoothQuant does (Xiao et al., 2023). `sizes` are its weights'."""
        self.input_scales = sizes.view(-1, *[1] * (weight.ndim - 2))

    def _column_scales(self) -> Tensor:
        if self.input_scales is None:
            return torch.ones(1)
        return self.input_scales.flatten().repeat_interleave(self._columns // len(self.input_scales))

    def forward(self, weight: Tensor) -> Tensor:
        if self.rounds_weights:
            scales, levels = self.scales(), self.levels()
            scaled = weight.flatten(1) / scales
            # Gradients pass straight through the rounding, up to half a gap beyond the outermost levels.
            known = _uniform_levels(self.layer.bits) if self.centroids is None else levels  # Without asking a GPU.
            low, high = (1.5 * known[[0, -1]] - 0.5 * known[[1, -2]]).tolist()
            passing = scaled.clamp(low, high)
            nearest = levels.index_select(0, self._codes(scaled).flatten()).view(scaled.shape)
            weight = ((nearest + (passing - passing.detach())) * scales).view(weight.shape)
        return weight if self.mask is None else weight * self.mask

    def round_input(self, inputs: Tensor) -> Tensor:
        if not self.rounds_input:
            return inputs
        scale = self.log_input_step.exp()
        if self.input_scales is not None:
            scale = scale / self.input_scales
        return self._on_grid(inputs.float(), scale, self.input_zero)

    @torch.no_grad()
    def fit(self, weight: Tensor) -> None:
        """Sets the scales, and any centroids, for the least squared error: a coarse search, then Lloyd's algorithm."""
        columns = self._column_scales()
        rows = weight.flatten(1) / columns
        kept = torch.ones_like(rows) if self.mask is None else self.mask.flatten(1).float()
        widest = self._by_scale(rows.abs() * kept).amax(1).clamp_min(1e-8) / self.levels()[-1]

        def nearest(scales: Tensor) -> Tensor:
            self.log_steps.copy_(scales.log())
            return self.levels()[self._codes(rows * columns / self.scales())]

        errors = [
            self._by_scale((nearest(share * widest) * self.scales() / columns - rows).square() * kept).sum(1)
            for share in _CLIPPINGS
        ]
        scales = torch.tensor(_CLIPPINGS)[torch.stack(errors).argmin(0)] * widest
        for _ in range(_LLOYD_STEPS):
            levels = nearest(scales) * kept
            scales = self._by_scale(levels * rows).sum(1) / self._by_scale(levels.square()).sum(1).clamp_min(1)
            scales = scales.maximum(widest / 100)
            self.log_steps.copy_(scales.log())
            if self.centroids is not None:
                scaled = rows * columns / self.scales()
                codes, values = self._codes(scaled)[kept > 0], scaled[kept > 0] / WEIGHT_LEVELS
                self.centroids.scatter_reduce_(0, codes, values.clamp(-1, 1), "mean", include_self=False)

    @torch.no_grad()
    def fit_input(self, inputs: Tensor) -> None:
        if self.input_scales is not None:
            inputs = inputs * self.input_scales
        values = inputs[inputs.isfinite()]
        values = values[torch.randint(len(values), (_MOST_INPUT_VALUES,), generator=torch.Generator().manual_seed(0))]
        low, high = values.min().clamp_max(0), values.max().clamp_min(1e-6)
        widest = (high - low) / (2**self.layer.activation_bits - 1)
        self.input_zero.copy_((-low / widest).round())
        scales = (share * widest for share in _CLIPPINGS)
        best = min(scales, key=lambda scale: float(F.mse_loss(self._on_grid(values, scale, self.input_zero), values)))
        self.log_input_step.copy_(best.log())

    @torch.no_grad()
    def stored(self, weight: Tensor) -> QuantizedWeight:
        kept = None if self.mask is None else self.mask.flatten(1).numpy()
        if not self.rounds_weights:
            return QuantizedWeight(FLOAT_BITS, kept)
        codes = self._codes(weight.flatten(1) / self.scales()).to(torch.uint8).numpy()
        groups = self.log_steps.exp().view(self._rows, -1).numpy() if self._group_size < self._columns else None
        grid = None
        if self.rounds_input:
            grid = InputGrid(self.layer.activation_bits, float(self.log_input_step.exp()), int(self.input_zero))
        return QuantizedWeight(
            self.layer.bits, kept, codes, self.levels().to(torch.int8).numpy(), groups, self._group_size, grid
        )

    def _codes(self, scaled: Tensor) -> Tensor:
        return torch.bucketize(scaled.detach().contiguous(), midpoints(self.levels()))

    def _by_scale(self, rows: Tensor) -> Tensor:
        """A row for each scale, of the values that share it."""
        return F.pad(rows, (0, -self._columns % self._group_size)).reshape(len(self.log_steps), -1)

    def _on_grid(self, values: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return _round((values / scale).clamp(-float(zero), 2**self.layer.activation_bits - 1 - float(zero))) * scale
