"""Quantizes one block of a language model, or one table, to each of several types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from automc.core import GGML_TYPES, DecoderLayout, block_name
from automc.models.language import ATTENTION, FEED_FORWARD, converted, run_block
from automc.policies.gguf._gptq import Feedback, quantize_matrix

# The layers that share an input, and so a Hessian.
_GROUPS = ATTENTION[:3], ATTENTION[3:], FEED_FORWARD[:2], FEED_FORWARD[2:]
# A text's first token has thousands of times the usual energy in some layers, and must not become the whole sample.
_MOST_ENERGY = 30.0
# The Hessian is shrunk towards its diagonal, the more so the fewer tokens it has seen for each column.
_SHRINKAGE, _SHRINKAGE_BY_COLUMNS, _DAMPING = 0.02, 0.7, 1e-3


@dataclass(frozen=True)
class QuantizedMatrix:
    """One module's weight in one type."""

    module: str
    type: str
    packed: Tensor
    sensitivity: float
    """The KL divergence that it is predicted to cause."""


@dataclass(frozen=True)
class BlockJob:
    """All that quantizing one block needs, so that any node can do it."""

    layout: DecoderLayout
    index: int
    weights: dict[str, Tensor]
    """By their names within the block, in the checkpoint's precision."""
    inputs: list[Tensor]
    """The original's residual stream before the block, for each batch."""
    row_weights: Mapping[str, Tensor]
    types: Mapping[str, Sequence[str]]

    @torch.no_grad()
    def run(self, dtype: torch.dtype, device: str) -> list[QuantizedMatrix]:
        hessians, results = self._hessians(dtype, device), []
        tokens = sum(stream.shape[0] * stream.shape[1] for stream in self.inputs)
        for names in _GROUPS:
            weights = {f"{block_name(self.index)}.{name}": self.weights[f"{name}.weight"] for name in names}
            results += _quantize(weights, hessians.pop(names[0]), tokens, self.row_weights, self.types)
        return results

    def _hessians(self, dtype: torch.dtype, device: str) -> dict[str, Tensor]:
        """The Hessian of each group of layers that share an input, by its first layer."""
        weights = {name: converted(tensor, dtype, device) for name, tensor in self.weights.items()}
        widths = {names[0]: weights[f"{names[0]}.weight"].shape[1] for names in _GROUPS}
        sums = {name: torch.zeros(width, width, device=device) for name, width in widths.items()}

        def observe(name: str, inputs: Tensor, _: Tensor) -> None:
            if name in sums:
                rows = inputs.flatten(0, 1)
                norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(1e-20)
                _add_upper_gram(sums[name], rows * (_MOST_ENERGY**0.5 * norms.median() / norms).clamp_max(1))

        tokens = 0
        for stream in self.inputs:
            run_block(self.layout, stream.to(device, torch.float32), weights, observe)
            tokens += stream.shape[0] * stream.shape[1]
        return {name: upper.triu_().add_(upper.triu(1).T).div_(tokens) for name, upper in sums.items()}


@dataclass(frozen=True)
class TableJob:
    """All that is needed to quantize the embedding table, or the head, to each of its types."""

    module: str
    weight: Tensor
    hessian: Tensor
    tokens: int
    row_weights: Mapping[str, Tensor]
    types: Mapping[str, Sequence[str]]

    @torch.no_grad()
    def run(self, dtype: torch.dtype, device: str) -> list[QuantizedMatrix]:
        hessian = self.hessian.to(device, copy=True)
        return _quantize({self.module: self.weight}, hessian, self.tokens, self.row_weights, self.types)


def _add_upper_gram(gram: Tensor, rows: Tensor) -> None:
    """A Gram matrix is symmetric, so most of what lies below its diagonal is skipped."""
    step = -(-len(gram) // 4)
    for start in range(0, len(gram), step):
        gram[start : start + step, start:] += rows[:, start : start + step].T @ rows[:, start:]


def _factor(hessian: Tensor, tokens: int, block_sizes: set[int]) -> Feedback:
    """Damps and factors the Hessian for GPTQ's error feedback. Overwrites `hessian`."""
    diagonal = hessian.diagonal()
    diagonal += _DAMPING * diagonal.median() + 1e-20
    diagonal *= 1 + _SHRINKAGE + _SHRINKAGE_BY_COLUMNS * len(hessian) / tokens
    try:
        return Feedback.of(hessian, block_sizes)
    except torch.linalg.LinAlgError:  # Sums of bfloat16 products may be slightly indefinite.
        diagonal *= 1.5
        return Feedback.of(hessian, block_sizes)


def _quantize(
    weights: Mapping[str, Tensor],
    hessian: Tensor,
    tokens: int,
    row_weights: Mapping[str, Tensor],
    types: Mapping[str, Sequence[str]],
) -> list[QuantizedMatrix]:
    """Modules that share a Hessian are rounded together, which saves calls."""
    wanted = {each: [name for name in weights if each in types[name]] for each in GGML_TYPES}
    feedback = _factor(hessian, tokens, {GGML_TYPES[each].block_size for each, names in wanted.items() if names})
    results = []
    for type_name, names in wanted.items():
        if not names:
            continue
        counts = [len(weights[name]) for name in names]
        stacked = torch.cat([weights[name] for name in names]).to(hessian.device)
        packed, errors = (each.split(counts) for each in quantize_matrix(stacked, type_name, feedback))
        for name, rows, error in zip(names, packed, errors, strict=True):
            results.append(QuantizedMatrix(name, type_name, rows.clone(), float(row_weights[name] @ error) / 2))
    return results
