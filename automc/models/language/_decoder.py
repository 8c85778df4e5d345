"""The forward pass of a Llama-family model, as functions of its weights, so that they can be streamed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import FINAL_NORM, TABLE, DecoderLayout, block_name

Weights = Callable[[str], Tensor]
"""Gives a tensor by its name in the checkpoint."""
Observer = Callable[[str, Tensor, Tensor], None]
"""Is told each linear layer's name within its block, its input and its output."""

ATTENTION = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"
FEED_FORWARD = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"


@dataclass(frozen=True)
class KeysAndValues:
    """One block's cache for generating, with room for every position."""

    keys: Tensor
    values: Tensor


def converted(tensor: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    """A matrix in the precision of the products, or a norm or a bias in float32."""
    return tensor.to(device, dtype if tensor.ndim == 2 else torch.float32)


def in_block(layout: DecoderLayout, weights: Weights, index: int) -> dict[str, Tensor]:
    """A block's tensors, by their names within it."""
    return {name.removeprefix(f"{block_name(index)}."): weights(name) for name in layout.tensors_in(index)}


@dataclass(frozen=True)
class Decoder:
    """A model whose weights are fetched as each block needs them."""

    layout: DecoderLayout
    weights: Weights
    dtype: torch.dtype = torch.float32
    """Of the matrix products. The residual stream and the norms are always float32."""
    device: str = "cpu"

    def tensor(self, name: str) -> Tensor:
        return converted(self.weights(name), self.dtype, self.device)

    def block(self, index: int) -> dict[str, Tensor]:
        return in_block(self.layout, self.tensor, index)

    def head(self) -> Tensor:
        return self.tensor(f"{self.layout.head}.weight")

    def embed(self, batches: list[Tensor]) -> list[Tensor]:
        table = self.weights(f"{TABLE}.weight")
        return [F.embedding(tokens.to(table.device), table).to(self.device, torch.float32) for tokens in batches]

    def normalise(self, stream: Tensor) -> Tensor:
        """The head's input, from the last block's output."""
        return _norm(self.layout, stream, self.tensor(f"{FINAL_NORM}.weight"))

    @torch.no_grad()
    def hidden_states(self, batches: list[Tensor]) -> list[Tensor]:
        """The head's input for each batch of tokens. Every block is fetched once."""
        streams = self.embed(batches)
        for index in range(self.layout.blocks):
            weights = self.block(index)
            for at, stream in enumerate(streams):
                streams[at] = run_block(self.layout, stream, weights)
        return [self.normalise(stream) for stream in streams]


def run_block(
    layout: DecoderLayout,
    stream: Tensor,
    weights: Mapping[str, Tensor],
    observe: Observer | None = None,
    cache: KeysAndValues | None = None,
    position: int = 0,
) -> Tensor:
    """Runs one decoder block on the residual stream.

    `stream` is [batch, positions, width]. With a `cache`, it is the one token at `position`.
    """
    dtype = weights[f"{ATTENTION[0]}.weight"].dtype

    def linear(name: str, inputs: Tensor) -> Tensor:
        outputs = F.linear(inputs, weights[f"{name}.weight"])
        if f"{name}.bias" in weights:
            outputs = outputs + weights[f"{name}.bias"]
        if observe:
            observe(name, inputs, outputs)
        return outputs

    def heads(name: str, inputs: Tensor) -> Tensor:
        split = linear(name, inputs).unflatten(-1, (-1, layout.head_size)).transpose(1, 2)
        norm = weights.get(name.replace("_proj", "_norm.weight"))
        return split if norm is None else _norm(layout, split.float(), norm)

    inputs = _norm(layout, stream, weights["input_layernorm.weight"]).to(dtype)
    queries, keys, values = (heads(name, inputs) for name in ATTENTION[:3])
    queries, keys = _rotate(layout, position, queries, keys)
    attended = _attend(queries.to(dtype), keys.to(dtype), values.to(dtype), cache, position)
    stream = stream + linear(ATTENTION[3], attended.transpose(1, 2).flatten(2))

    inputs = _norm(layout, stream, weights["post_attention_layernorm.weight"]).to(dtype)
    gate, up, down = FEED_FORWARD
    return stream + linear(down, (F.silu(linear(gate, inputs)) * linear(up, inputs)).to(dtype))


def _norm(layout: DecoderLayout, values: Tensor, weight: Tensor) -> Tensor:
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + layout.norm_epsilon) * weight


def _rotate(layout: DecoderLayout, first: int, *tensors: Tensor) -> list[Tensor]:
    device = tensors[0].device
    positions = torch.arange(first, first + tensors[0].shape[2], device=device)
    angles = torch.outer(positions.float(), torch.tensor(layout.frequencies, device=device))
    cos, sin = layout.rotary_gain * angles.cos(), layout.rotary_gain * angles.sin()
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    return [tensor * cos + tensor.roll(layout.head_size // 2, -1) * sin for tensor in tensors]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, cache: KeysAndValues | None, position: int) -> Tensor:
    if cache is None:
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    cache.keys[:, :, position], cache.values[:, :, position] = keys[:, :, 0], values[:, :, 0]
    # The heads that share a key take the place of positions, so the cache is read once for them all.
    grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[3])
    so_far = slice(position + 1)
    attended = F.scaled_dot_product_attention(grouped, cache.keys[:, :, so_far], cache.values[:, :, so_far])
    return attended.reshape(queries.shape)
