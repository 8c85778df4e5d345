"""A quantized language model whose codes are fixed, and whose scales, norms and biases can be trained."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from automc.core import F16, TABLE, DecoderLayout, block_of
from automc.models.language import Decoder, run_block
from automc.runtimes.gguf import block_scales, unpack


class TrainableModel(nn.Module):
    """Every parameter is a relative change, starting at 0, so that one learning rate suits them all."""

    def __init__(
        self,
        layout: DecoderLayout,
        tensors: Mapping[str, Tensor],
        types: Mapping[str, str],
        dtype: torch.dtype,
        recompute: bool = False,
    ) -> None:
        """`tensors` are a file's, by the checkpoint's names: packed rows for the modules of `types`, else floats."""
        super().__init__()
        self._layout, self._dtype, self._recompute = layout, dtype, recompute
        self._parts: dict[str, _Matrix | _Vector] = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            self._parts[name] = _Matrix(tensor, types[module], dtype) if module in types else _Vector(tensor)
        self.parts = nn.ModuleList(self._parts.values())
        self._blocks = sorted({block for name in tensors if (block := block_of(name)) is not None})

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input, and its weight."""
        head = self._parts[f"{self._layout.head}.weight"]()

        def weights(name: str) -> Tensor:
            return head if name == f"{TABLE}.weight" and self._layout.head == TABLE else self._parts[name]()

        decoder = Decoder(self._layout, weights, self._dtype, str(head.device))

        def run(index: int, stream: Tensor) -> Tensor:
            return run_block(self._layout, stream, decoder.block(index))

        (stream,) = decoder.embed([tokens])
        for index in self._blocks:
            stream = checkpoint(run, index, stream, use_reentrant=False) if self._recompute else run(index, stream)
        return decoder.normalise(stream), head

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        """The trained tensors, in the form in which they were given."""
        return {name: part.stored() for name, part in self._parts.items()}


class _Vector(nn.Module):
    """A norm's weight, or a bias."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values)
        self.change = nn.Parameter(torch.zeros_like(values))

    def forward(self) -> Tensor:
        return self.values * (1 + self.change)

    def stored(self) -> Tensor:
        return self().cpu()


class _Matrix(nn.Module):
    """A quantized matrix, as a sum over each block's scale and offset of that number times a fixed pattern."""

    patterns: Tensor
    scales: Tensor

    def __init__(self, packed: Tensor, type_name: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._packed, self._type, self._dtype = packed, type_name, dtype
        if type_name == F16:
            self.register_buffer("patterns", packed.view(torch.float16))
            return
        scales, patterns = block_scales(type_name, packed), []
        for unit in torch.eye(scales.shape[2]):
            probe = packed.clone()
            block_scales(type_name, probe)[:] = unit
            patterns.append(unpack(type_name, probe).view(*scales.shape[:2], -1).to(dtype))
        self.register_buffer("patterns", torch.stack(patterns))
        self.register_buffer("scales", scales.movedim(2, 0)[..., None].float().contiguous())
        self.change = nn.Parameter(torch.zeros_like(self.scales))

    def forward(self) -> Tensor:
        if self._type == F16:
            return self.patterns.to(self._dtype)
        return _Dequantize.apply(self._trained_scales(), self.patterns)

    def stored(self) -> Tensor:
        if self._type == F16:
            return self._packed
        packed = self._packed.clone()
        block_scales(self._type, packed)[:] = self._trained_scales()[..., 0].movedim(0, 2).cpu()
        return packed

    def _trained_scales(self) -> Tensor:
        if len(self.change) == 1:
            return self.scales * (1 + self.change)
        # Scale and offset cancel in most weights, so one change stretches both, and the other only shifts.
        stretch, shift = self.change
        return self.scales * torch.stack([1 + stretch, 1 + stretch + shift / 2])


class _Dequantize(torch.autograd.Function):
    """Sums in float32 and keeps nothing but the patterns, where autograd would keep a float32 copy of each."""

    @staticmethod
    def forward(context: Any, scales: Tensor, patterns: Tensor) -> Tensor:
        context.save_for_backward(patterns)
        weight = patterns[0].float().mul_(scales[0]) if patterns.dtype != torch.float32 else patterns[0] * scales[0]
        if len(patterns) > 1:
            weight.addcmul_(patterns[1], scales[1])
        return weight.to(patterns.dtype).flatten(1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (patterns,) = context.saved_tensors
        return (patterns * gradient.reshape(patterns.shape[1:])).sum(-1, keepdim=True).float(), None
