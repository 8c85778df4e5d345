"""`nn.MultiheadAttention` as four linear layers.

torch's own module keeps its projections inside one function, where they can be neither pruned nor quantized, and its
export fixes the length of the sequence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.models.normalising._wrappers import replace_modules


class Attention(nn.Module):
    """Takes the arguments of `nn.MultiheadAttention`, and gives its results, with any number of heads."""

    # `nn.TransformerEncoderLayer` reads this, and so keeps off its fused path.
    in_proj_bias = None

    def __init__(self, original: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = original.embed_dim, original.num_heads, original.head_dim
        self.batch_first, self.dropout = original.batch_first, original.dropout
        if original.in_proj_weight is None:
            weights = (original.q_proj_weight, original.k_proj_weight, original.v_proj_weight)
        else:
            weights = original.in_proj_weight.chunk(3)
        biases = (None,) * 3 if original.in_proj_bias is None else original.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(_linear, weights, biases)
        self.out_proj = _linear(original.out_proj.weight, original.out_proj.bias)
        self.train(original.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # Only a hint that describes `attn_mask`.
    ) -> tuple[Tensor, Tensor | None]:
        if query.ndim == 2:
            axis = 0 if self.batch_first else 1
            padding = None if key_padding_mask is None else key_padding_mask[None]
            query, key, value = (each.unsqueeze(axis) for each in (query, key, value))
            output, weights = self.forward(query, key, value, padding, need_weights, attn_mask, average_attn_weights)
            return output.squeeze(axis), None if weights is None else weights[0]
        if not self.batch_first:
            query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        queries, keys, values = map(self._split_heads, (self.q_proj(query), self.k_proj(key), self.v_proj(value)))
        mask = _joint_mask(attn_mask, key_padding_mask, query)
        dropout, scale = self.dropout if self.training else 0.0, self.head_dim**-0.5
        weights = None
        if need_weights:
            scores = (queries * scale) @ keys.transpose(2, 3)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout, self.training)
            mixed = weights @ values
            if average_attn_weights:
                weights = weights.mean(1)
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scale)
        output = self.out_proj(mixed.transpose(1, 2).reshape(query.shape[0], query.shape[1], -1))
        return output if self.batch_first else output.transpose(0, 1), weights

    def _split_heads(self, projected: Tensor) -> Tensor:
        return projected.reshape(projected.shape[0], projected.shape[1], -1, self.head_dim).transpose(1, 2)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer


def _joint_mask(attn_mask: Tensor | None, key_padding_mask: Tensor | None, query: Tensor) -> Tensor | None:
    """What is added to the scores, which are [batch, heads, queries, keys]."""
    masks = []
    if attn_mask is not None:
        per_head = attn_mask.ndim == 3
        masks.append(attn_mask.reshape(query.shape[0], -1, *attn_mask.shape[1:]) if per_head else attn_mask)
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, None, None])
    additive = [torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask for mask in masks]
    return sum(additive[1:], additive[0]).to(query.dtype) if additive else None


def _is_replaceable(module: nn.Module) -> bool:
    if not isinstance(module, nn.MultiheadAttention) or type(module).forward is not nn.MultiheadAttention.forward:
        return False
    return module.bias_k is None and not module.add_zero_attn


def has_fused_attention(model: nn.Module) -> bool:
    return any(_is_replaceable(module) for module in model.modules() if module is not model)


def unfuse_attention(model: nn.Module) -> nn.Module:
    replace_modules(model, lambda module: Attention(module) if _is_replaceable(module) else module)  # type: ignore[arg-type]
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model
