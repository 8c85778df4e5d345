"""The bytes of ggml's quantized blocks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from automc.core import F16, GGML_TYPES


@dataclass(frozen=True)
class Blocks:
    """Quantized blocks before packing, one in each row. Codes count from the grid's lowest level."""

    codes: Tensor
    scale: Tensor
    offset: Tensor
    """For the K-quants, the scale of the minimums that are subtracted."""
    sub_scales: Tensor
    """Whole numbers, for the groups within a block of 256."""
    sub_offsets: Tensor


def pack(type_name: str, blocks: Blocks) -> Tensor:
    """The bytes of each block, as a row."""
    parts = _LAYOUTS[type_name](blocks)
    return torch.cat([part.to(torch.uint8).flatten(1) for part in parts], 1)


def unpack(type_name: str, packed: Tensor) -> Tensor:
    """The float32 weights that rows of bytes stand for, by the `gguf` package's own reading of them."""
    import gguf

    if type_name == F16:
        return packed.view(torch.float16).float()
    return torch.from_numpy(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[type_name]))


def as_f16(weight: Tensor) -> Tensor:
    """The bytes of a matrix in the type F16."""
    return weight.to("cpu", torch.float16).contiguous().view(torch.uint8)


def block_scales(type_name: str, packed: Tensor) -> Tensor:
    """A view of each block's scale and any offset, as [rows, blocks, 1 or 2]. Its weights are linear in them."""
    assert type_name != F16
    count = 2 if type_name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
    halves = packed.view(torch.float16).unflatten(1, (-1, GGML_TYPES[type_name].block_bytes // 2))
    return halves[..., -count:] if type_name in ("Q2_K", "Q3_K", "Q6_K") else halves[..., :count]


def _half(values: Tensor) -> Tensor:
    return values.to(torch.float16).reshape(-1, 1).contiguous().view(torch.uint8)


def _bits(values: Tensor, width: int, run: int, lowest: int = 0) -> Tensor:
    """Packs `width` bits of each value, from bit `lowest`. Values that are `run` places apart share a byte."""
    fields = (values.to(torch.uint8) >> lowest & 2**width - 1).unflatten(1, (-1, 8 // width, run))
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=values.device)
    return (fields << shifts[:, None]).sum(2, dtype=torch.uint8)


def _six_bit_pairs(blocks: Blocks) -> list[Tensor]:
    """The eight scales and eight minimums of Q4_K and Q5_K, in twelve bytes."""
    scales, offsets = blocks.sub_scales, blocks.sub_offsets
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, offsets)]
    return [_half(blocks.scale), _half(blocks.offset), *firsts, scales[:, 4:] & 15 | (offsets[:, 4:] & 15) << 4]


def _q2_k(blocks: Blocks) -> list[Tensor]:
    pairs = blocks.sub_scales | blocks.sub_offsets << 4
    return [pairs, _bits(blocks.codes, 2, 32), _half(blocks.scale), _half(blocks.offset)]


def _q3_k(blocks: Blocks) -> list[Tensor]:
    codes, scales = blocks.codes, blocks.sub_scales + 32
    return [
        _bits(codes, 1, 32, 2),
        _bits(codes, 2, 32),
        _bits(scales, 4, 8),
        _bits(scales, 2, 4, 4),
        _half(blocks.scale),
    ]


def _q6_k(blocks: Blocks) -> list[Tensor]:
    return [_bits(blocks.codes, 4, 64), _bits(blocks.codes, 2, 32, 4), blocks.sub_scales & 255, _half(blocks.scale)]


def _iq4_xs(blocks: Blocks) -> list[Tensor]:
    scales = blocks.sub_scales + 32
    return [_half(blocks.scale), _bits(scales, 2, 1, 4), _bits(scales, 4, 1), _bits(blocks.codes, 4, 16)]


_LAYOUTS: dict[str, Callable[[Blocks], list[Tensor]]] = {
    "Q4_0": lambda each: [_half(each.scale), _bits(each.codes, 4, 16)],
    "IQ4_NL": lambda each: [_half(each.scale), _bits(each.codes, 4, 16)],
    "Q4_1": lambda each: [_half(each.scale), _half(each.offset), _bits(each.codes, 4, 16)],
    "Q5_0": lambda each: [_half(each.scale), _bits(each.codes, 1, 1, 4), _bits(each.codes, 4, 16)],
    "Q5_1": lambda each: [_half(each.scale), _half(each.offset), _bits(each.codes, 1, 1, 4), _bits(each.codes, 4, 16)],
    "Q8_0": lambda each: [_half(each.scale), each.codes - 127],
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda each: [*_six_bit_pairs(each), _bits(each.codes, 4, 32)],
    "Q5_K": lambda each: [*_six_bit_pairs(each), _bits(each.codes, 1, 32, 4), _bits(each.codes, 4, 32)],
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
}
