"""How much each layer's outputs matter to the model's predictions, from one backward pass, a block at a time.

The gradients are those of random directions whose covariance is the Fisher information of the predicted distribution,
so half the square of a change's product with them estimates the KL divergence that it causes.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import TABLE, block_name
from automc.models.language import Decoder, run_block

_LOGITS_AT_ONCE = 2**22


@dataclass(frozen=True)
class FisherStatistics:
    """What was measured, by module or by block."""

    tokens: int
    row_weights: dict[str, Tensor] = field(default_factory=dict)
    """Each output's mean squared gradient."""
    input_energies: dict[str, Tensor] = field(default_factory=dict)
    """Each input's mean square, which is llama.cpp's importance matrix."""
    table_hessians: dict[str, Tensor] = field(default_factory=dict)
    removals: dict[str, float] = field(default_factory=dict)
    """The divergence that skipping a block would cause, to second order."""


def measure_importance(decoder: Decoder, batches: list[Tensor]) -> FisherStatistics:
    layout, found = decoder.layout, FisherStatistics(sum(batch.numel() for batch in batches))
    streams, inputs = decoder.embed(batches), []
    for index in range(layout.blocks):
        inputs.append([stream.to("cpu", decoder.dtype) for stream in streams])
        weights = decoder.block(index)
        streams = [run_block(layout, stream, weights) for stream in streams]
    gradients = _through_the_head(decoder, streams, found)
    for index in reversed(range(layout.blocks)):
        gradients = _through_a_block(decoder, index, inputs.pop(), gradients, found)

    # A token's row is read about as often as it is predicted.
    rows = found.row_weights[TABLE] = found.row_weights[layout.head]
    flat = torch.cat([gradient.flatten(0, 1) for gradient in gradients])
    as_input = (flat.T @ flat).cpu() / found.tokens / rows.sum()
    found.table_hessians[TABLE] = as_input + found.table_hessians.get(TABLE, 0)
    return found


def _through_the_head(decoder: Decoder, streams: list[Tensor], found: FisherStatistics) -> list[Tensor]:
    """The gradient at the last block's output, for each batch."""
    head, name, random = decoder.head(), decoder.layout.head, torch.Generator().manual_seed(0)

    def signs(*shape: int) -> Tensor:
        return (2.0 * torch.randint(2, shape, generator=random) - 1).to(head.device)

    rows = torch.zeros(len(head), device=head.device)
    hessian = torch.zeros(head.shape[1], head.shape[1], device=head.device)
    gradients: list[Tensor] = []
    for stream in streams:
        hidden, parts = decoder.normalise(stream.requires_grad_()), []
        for part in hidden.detach().flatten(0, 1).split(max(_LOGITS_AT_ONCE // len(head), 1)):
            probabilities = F.linear(part.to(head.dtype), head).float().softmax(-1).clamp_min_(1e-12)
            noise = probabilities.sqrt().mul_(signs(len(head)))
            noise.addcmul_(probabilities, noise.sum(1, keepdim=True), value=-1)
            parts.append((noise.to(head.dtype) @ head).float() * signs(len(part), 1))
            variances = probabilities.addcmul_(probabilities, probabilities, value=-1)
            rows += variances.sum(0)
            hessian.addmm_(part.T, part * variances.sum(1, keepdim=True))
        gradients += torch.autograd.grad(hidden, stream, torch.cat(parts).view(hidden.shape))
    found.row_weights[name], found.table_hessians[name] = rows.cpu() / found.tokens, (hessian / rows.sum()).cpu()
    if name != TABLE:
        found.input_energies[name] = found.table_hessians[name].diagonal().clone()
    return gradients


def _through_a_block(
    decoder: Decoder, index: int, inputs: list[Tensor], gradients: list[Tensor], found: FisherStatistics
) -> list[Tensor]:
    """The gradients at the block's input, from those at its output."""
    weights, block = decoder.block(index), block_name(index)
    outputs: dict[str, Tensor] = {}

    def add(sums: dict[str, Tensor], name: str, values: Tensor) -> None:
        squares = values.detach().flatten(0, 1).float().square().sum(0).cpu()
        sums[f"{block}.{name}"] = sums.get(f"{block}.{name}", 0) + squares / found.tokens

    def observe(name: str, seen: Tensor, output: Tensor) -> None:
        outputs[name] = output
        add(found.input_energies, name, seen)

    earlier, found.removals[block] = [], 0.0
    for stored, gradient in zip(inputs, gradients, strict=True):
        stream = stored.to(decoder.device, torch.float32).requires_grad_()
        result = run_block(decoder.layout, stream, weights, observe)
        changes = ((result - stream).detach() * gradient).sum(-1)
        found.removals[block] += float(changes.square().sum()) / 2 / found.tokens
        at_input, *inner = torch.autograd.grad(result, [stream, *outputs.values()], gradient)
        earlier.append(at_input)
        for name, each in zip(outputs, inner, strict=True):
            add(found.row_weights, name, each)
    return earlier
