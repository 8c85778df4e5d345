"""The one training loop. It runs alone, or on every worker of a `torch.distributed` group."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.core import AutomcError
from automc.data import Split
from automc.tasks import Task
from automc.trainers._batches import Batch, batches
from automc.trainers._cpu_kernels import fast_backward
from automc.trainers._distillation import Distillation
from automc.trainers._gradients import Gradients, sum_over_workers
from automc.trainers._held_out import HeldOutErrors
from automc.trainers._modes import freezing_tables, set_training_mode
from automc.trainers._optimizers import Muon, make_optimizers
from automc.trainers._own_loop import run_own_loop
from automc.trainers._recompute import recomputing
from automc.trainers._state import Hook, Report, TrainLimits, TrainState, Validate
from automc.trainers._step_scales import rescaled, step_scales
from automc.trainers._teacher import Teacher

_WARM_UP = 0.04
_PROBE_SIZE, _PROBED_SHARES = 16, (1, 0.4, 0.15, 0.06, 0.02)


@dataclass(frozen=True)
class Recipe:
    """How to train: the optimizer, the batch, the loss and the precision."""

    optimizer: str
    lr: float
    weight_decay: float
    batch_size: int
    """Over all workers."""
    distillation: Distillation
    seed: int
    half: torch.dtype | None = None
    """The type for mixed precision."""
    hooks: tuple[Hook, ...] = ()
    device: str = "cpu"
    accumulate: int = 1
    recompute: bool = False
    frozen_norms: bool = False
    frozen_tables: bool = False
    """Whether large embedding tables stay as they are."""
    dropout: bool = True
    probes_rate: bool = False
    """Whether `lr` is lowered to what the model can take."""
    pretrained: bool = False
    """Whether the weights suit the scale of their inputs already, so that the steps must too."""


def train(
    model: nn.Module,
    split: Split,
    task: Task,
    teacher: Teacher | None,
    recipe: Recipe,
    limits: TrainLimits,
    validate: Validate | None = None,
    held_out_errors: HeldOutErrors | None = None,
) -> Iterator[Report]:
    """Trains `model` in place, and reports now and then. It ends on the CPU, in evaluation mode.

    It ends with the weights that it was given if its `held_out_errors` have clearly risen.
    """
    try:
        state = TrainState(model.to(recipe.device), limits, recipe.hooks, len(split), validate, held_out_errors)
        model.train()
        if task.own_training:
            yield from run_own_loop(task.own_training, model, split.loader(recipe.batch_size, True), state)
        else:
            with freezing_tables(model) if recipe.frozen_tables else nullcontext():
                yield from _steps(model, split, task, teacher, recipe, limits.start, state)
    finally:
        model.cpu()
        torch.cuda.empty_cache()


def _steps(
    model: nn.Module, split: Split, task: Task, teacher: Teacher | None, recipe: Recipe, start: int, state: TrainState
) -> Iterator[Report]:
    rank, workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    # Every worker probes the same examples, so that all take the same steps.
    count = min(max(recipe.batch_size // workers // recipe.accumulate, 2), _PROBE_SIZE)
    pair, sample = tree_map(lambda tensor: tensor.to(recipe.device), (split.sample(2)[0], split.sample(count)[0]))
    set_training_mode(model, pair, recipe.frozen_norms, recipe.dropout)
    stream = batches(
        split, teacher, recipe.batch_size, recipe.seed, start, rank, workers, lambda: state.progress, recipe.device
    )
    first = next(stream)
    scales, lr = step_scales(model, sample) if recipe.pretrained else {}, recipe.lr
    if recipe.probes_rate:
        part = next(first.parts(max(recipe.accumulate, first.size // _PROBE_SIZE), recipe.device))
        lr = _stable_rate(model, part, task, recipe, scales)
    torch.manual_seed(recipe.seed + start + rank)
    optimizers = make_optimizers(recipe.optimizer, model, lr, recipe.weight_decay)
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    scaler = torch.amp.GradScaler(recipe.device, enabled=recipe.half == torch.float16)
    gradients = Gradients(model, lambda part: _loss(model, part, task, recipe), recipe.batch_size, scaler)
    if recipe.device == "cuda":
        if task.has_static_loss and recipe.accumulate == 1 and not recipe.recompute:
            gradients.capture(first, recipe.device)
        if isinstance(optimizers[0], Muon):
            optimizers[0].capture()
        # Starting cuDNN and capturing would otherwise take all the time of the warm-up.
        state.restart_clock()
    for batch in chain([first], stream):
        own_loss = gradients.compute(batch, recipe.accumulate, recipe.device)
        # The first worker's clock counts, so that all take the same steps.
        own_share = state.share_done(recipe.batch_size) if rank == 0 else 0.0
        total, share_done = sum_over_workers([own_loss, own_share], recipe.device if workers > 1 else "cpu")
        if not math.isfinite(total):
            raise AutomcError(f"The loss became {total}; train.lr={recipe.lr:g} may be too high")
        for group, rate in rates:
            group["lr"] = rate * min(share_done / _WARM_UP, 1 - state.progress)
        with rescaled(scales):
            for optimizer in optimizers:
                scaler.step(optimizer)
        scaler.update()
        if report := state.after_step(recipe.batch_size, share_done, total):
            yield report
        if state.progress == 1:
            return


def _stable_rate(model: nn.Module, batch: Batch, task: Task, recipe: Recipe, scales: dict[Tensor, Tensor]) -> float:
    """The highest learning rate at which one step lowers its own batch's loss.

    Frozen norms do not absorb a step that is too long.
    """
    recipe = replace(recipe, half=None)

    def loss() -> Tensor:
        torch.manual_seed(recipe.seed)  # The same dropout each time.
        return _loss(model, batch, task, recipe)

    (before := loss()).backward()
    starts = {parameter: parameter.detach().clone() for parameter in model.parameters()}
    with rescaled(scales):
        for optimizer in make_optimizers(recipe.optimizer, model, recipe.lr, recipe.weight_decay):
            optimizer.step()
    with torch.no_grad():
        taken = 1.0
        for share in _PROBED_SHARES:
            # A first step is proportional to the rate, so a shorter one lies on the way back.
            for parameter, start in starts.items():
                parameter.lerp_(start, 1 - share / taken)
            taken = share
            if loss() < before:
                break
        for parameter, start in starts.items():
            parameter.copy_(start)
    rate = torch.tensor(share * recipe.lr)
    if dist.is_initialized():
        dist.broadcast(rate, 0)
    return float(rate)


def _loss(model: nn.Module, batch: Batch, task: Task, recipe: Recipe) -> Tensor:
    features = recipe.distillation.features if batch.teacher_outputs else ()
    with (
        torch.autocast(recipe.device, recipe.half, enabled=recipe.half is not None),
        # Recomputing happens outside any such context, and must save the same tensors.
        recomputing(model) if recipe.recompute else fast_backward(model, recipe.device),
    ):
        outputs, label_loss = task.training_step(model, batch.inputs, batch.targets, features)
    if batch.teacher_outputs:
        return recipe.distillation.loss(task, outputs, batch.teacher_outputs, label_loss, batch.token_mask)
    assert label_loss is not None
    return label_loss
