"""The auxiliary heads of discrimination-aware pruning: normalisation, ReLU, average pooling and a linear layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from automc.policies.importance._ranking import Loss
from automc.policies.importance._readers import Reader, centred
from automc.policies.pruning import LayerCapture, grid_of, rows_at

_MOST_VALUES = 2_000_000
"""Bounds a head's patches, by pooling over only some positions of each example."""
_ITERATIONS = 20
_DECAY = 5.0
"""Divided by the number of examples. A sample is small enough for a head to learn by heart."""


def head_loss(
    reader: Reader, capture: LayerCapture, outputs: list[Tensor], loss: Loss
) -> Callable[[Tensor], Tensor] | None:
    """The task's loss through a head on a layer, as a function of weights like `reader.matrix`.

    It is 1 when the head is told nothing about the examples. The model's output layer is its own head. There is no
    head for a layer whose first axis does not run over examples, nor for a task that ignores the first output.
    """
    first, examples = outputs[0], len(outputs[0])
    if capture.output.ndim < 2 or len(capture.output) % examples:
        return None
    with torch.enable_grad():
        if not loss([first.clone().requires_grad_(), *outputs[1:]]).requires_grad:
            return None
    grid = grid_of(capture.output, capture.channel_axis)
    positions = torch.unravel_index(_positions(examples, grid.numel() // examples, len(reader.matrix)), grid)
    # Each example must keep as many rows as the others, so what is not finite counts as zero.
    patches = centred(capture.patches(positions).nan_to_num(0, 0, 0)) * (reader.output_unit / reader.input_unit)
    shortcut = torch.zeros(())
    if capture.shortcut is not None:
        shortcut = centred(rows_at(capture.shortcut, capture.channel_axis, positions).nan_to_num(0, 0, 0))
    original = patches @ reader.matrix + shortcut

    def task_loss(prediction: Tensor) -> Tensor:
        return loss([prediction, *outputs[1:]])

    head: Callable[[Tensor], Tensor]
    if first.ndim == 2 and torch.equal(capture.output, first):
        head = partial(torch.add, first.mean(0))
    else:
        head = _train(original, first, task_loss)
    loss_at_zero = abs(float(task_loss(head(torch.zeros_like(original)))))
    if loss_at_zero > 1e-12:
        return lambda weights: task_loss(head(patches @ weights + shortcut)) / loss_at_zero
    return None


def _positions(examples: int, each: int, unknowns: int) -> Tensor:
    """Random positions, as many for each example, in the order of the examples."""
    count = min(max(_MOST_VALUES // (examples * unknowns), 1), each)
    chosen = torch.rand(examples, each, generator=torch.Generator().manual_seed(0)).topk(count).indices
    return (chosen + each * torch.arange(examples)[:, None]).flatten()


def _train(rows: Tensor, like: Tensor, loss: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A head that maps such centred rows to a tensor shaped like the output `like`."""
    examples, width = len(like), like.shape[1] if like.ndim > 1 else 1
    spread, link = _spread(rows), _link(like)

    def pool(rows: Tensor) -> Tensor:
        # Unlike relu, this has a gradient at zero, where the selection starts.
        pooled = torch.where(rows < 0, 0, rows / spread).view(examples, -1, len(spread)).mean(1)
        # Fewer channels shift every example's features alike, which a new bias would undo.
        return pooled - pooled.mean(0)

    features = pool(rows)
    feature_spread = _spread(features)
    weight, bias = torch.zeros(len(spread), width, requires_grad=True), torch.zeros(width, requires_grad=True)

    def predict(features: Tensor) -> Tensor:
        scores = torch.addmm(bias, features / feature_spread, weight)
        return link(scores.view(*like.shape[:2], *[1] * (like.ndim - 2))).expand_as(like).contiguous()

    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        value = loss(predict(features)) + _DECAY / examples * weight.square().sum()
        weight.grad, bias.grad = (each.contiguous() for each in torch.autograd.grad(value, [weight, bias]))
        return value.detach()

    optimizer.step(objective)
    return lambda rows: predict(pool(rows))


def _spread(rows: Tensor) -> Tensor:
    """Each column's deviation, with a floor so that rounding noise is not magnified into a feature."""
    deviations = rows.square().mean(0).sqrt()
    return deviations.clamp_min(1e-3 * float(deviations.max()) + 1e-12)


def _link(output: Tensor) -> Callable[[Tensor], Tensor]:
    """Makes a head give probabilities, or their logarithms, where the model does: its loss may accept nothing else."""

    def adds_up_to_one(values: Tensor) -> bool:
        return values.ndim > 1 and values.shape[1] > 1 and bool((values.sum(1) - 1).abs().max() < 1e-3)

    if output.min() >= 0 and output.max() <= 1:
        return partial(torch.softmax, dim=1) if adds_up_to_one(output) else torch.sigmoid
    return partial(torch.log_softmax, dim=1) if adds_up_to_one(output.exp()) else lambda scores: scores
