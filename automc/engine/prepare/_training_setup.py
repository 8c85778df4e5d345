"""Decides, once for all fine-tunes, the teacher, the optimizer and the memory that a trial takes."""

from collections.abc import Collection
from dataclasses import replace
from math import isclose, prod

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from automc.config import default_of
from automc.core import Choice, Range
from automc.data import TokenSplit, spread_rows
from automc.engine.planning import acts_before_training
from automc.engine.prepare._inputs import Inputs
from automc.engine.prepare._references import teacher_file
from automc.engine.trial._training_settings import optimizer_of
from automc.engine.trial._workload import TrainingSetup, Workload
from automc.models import is_transformer
from automc.runtimes import Session
from automc.surrogates import regime_of
from automc.trainers import LEARNING_RATES, Teacher, should_freeze_bn

# A pretrained transformer is ruined by the learning rates that suit other networks. So is any large image model that
# knows more than the data could teach it again.
_LOW_LR_SCALE = 0.1
# Such a model sees only thousands of examples, and at a low rate it needs many steps.
_SMALL_BATCH = 16
# A text encoder's rate is inversely proportional to its width: 4e-4 for MiniLM, and 2e-4 for BERT.
_TEXT_LR_SCALE_BY_WIDTH, _HIGHEST_TEXT_LR_SCALE = 160, 0.5
_TOKENS_IN_A_BATCH, _FEWEST_TEXTS = 512, 4
_BATCH_FACTOR = 8
_INT8_SPEEDUP_FOR_A_TEACHER = 1.1
_WORKER_BYTES = 1.2e9
# The original, its file and sessions, the student, its gradients and the optimizer's state.
_MODEL_COPIES = 16
# Each layer's output, as it is kept again after its normalisation and its activation.
_BYTES_FOR_AN_ACTIVATION = 12
# A wide encoder's refit remembers about a third of its layers' outputs, in float.
_BYTES_FOR_A_REFIT_TARGET = 1.5


def set_up_training(
    inputs: Inputs, workload: Workload, int8_layers: set[str], earlier_rates: Collection[float] = ()
) -> TrainingSetup | None:
    """How every fine-tune trains.

    `int8_layers` are those that the teacher may have in int8. `earlier_rates` are the learning rates of a resumed run.
    """
    config, original, baseline = workload.config, workload.original, workload.baseline
    if config.train.epochs == 0:
        return None
    # Without compression training should beat the original, not stay close to it.
    features = workload.structure.features if config.space else {}
    teacher, frozen_norms, norms_fit = None, False, False
    if baseline.pretrained and not workload.task.own_training:
        is_faster = workload.int8 and workload.int8.speedup > _INT8_SPEEDUP_FOR_A_TEACHER
        teacher = teacher_file(inputs, baseline, features, int8_layers if is_faster else ())
        part = config.train.batch_size // config.train.accumulate
        count = max(min(part, workload.sample_size), 2)
        frozen_norms = should_freeze_bn(original.model, original.inputs(count))
        if frozen_norms and original.train.augmentations:
            augmented, _ = original.train.batch(spread_rows(original.train, count), torch.Generator().manual_seed(0))
            norms_fit = not should_freeze_bn(original.model, augmented)
    setup = usual = TrainingSetup(
        teacher=teacher,
        features=features,
        optimizer=optimizer_of(config, original.model, max(baseline.metrics.macs, 1)),
        lr_scale=1.0,
        batch_size=config.train.batch_size,
        frozen_norms=frozen_norms,
        memory=inputs.data.memory,
        is_table_mlp=bool(config.space) and workload.structure.is_mlp and _is_a_table(original.inputs(2)),
        norms_fit_augmented_data=norms_fit,
    )
    # A model that `pretrain` made has just shown that it can take the usual rates.
    if baseline.pretrained and not inputs.trained_here:
        setup = _for_a_pretrained_model(usual, workload)
    # A run goes on as it began, and release 0.2.0 had only the last two.
    candidates = setup, usual, replace(usual, lr_scale=_LOW_LR_SCALE)
    # The first fine-tune takes the default rate. Later ones may go beyond the usual range.
    for candidate in candidates:
        if any(isclose(rate, default_of(_searched_rates(candidate))) for rate in earlier_rates):
            return candidate
    for candidate in candidates:
        rates = _searched_rates(candidate)
        if all(rates.low <= rate <= rates.high for rate in earlier_rates):
            return candidate
    return setup


def _for_a_pretrained_model(usual: TrainingSetup, workload: Workload) -> TrainingSetup:
    config, original = workload.config, workload.original
    recovers = usual.teacher and config.space
    widths = [min(layer.inputs, layer.outputs) for layer in workload.structure.layers.values() if layer.over_sequence]
    if recovers and isinstance(original.train, TokenSplit) and is_transformer(original.model) and widths:
        scale = min(_TEXT_LR_SCALE_BY_WIDTH / max(widths), _HIGHEST_TEXT_LR_SCALE)
        tokens = float(original.train.lengths.float().mean())
        batch_size = min(max(round(_TOKENS_IN_A_BATCH / tokens), _FEWEST_TEXTS), usual.batch_size)
        setup = replace(usual, lr_scale=scale, is_text_encoder=True)
    elif recovers and _is_large_with_scarce_data(workload, usual.frozen_norms):
        setup, batch_size = replace(usual, lr_scale=_LOW_LR_SCALE), _SMALL_BATCH
    elif is_transformer(original.model):
        return replace(usual, lr_scale=_LOW_LR_SCALE)
    else:
        return usual
    if "batch_size" not in config.train.model_fields_set:
        setup = replace(setup, batch_size=batch_size)
    if config.train.optimizer == "auto":
        setup = replace(setup, optimizer="adamw")
    return setup


def _is_a_table(inputs: object) -> bool:
    return isinstance(inputs, torch.Tensor) and inputs.ndim == 2 and inputs.is_floating_point()


def _searched_rates(training: TrainingSetup) -> Range:
    low, high = (rate * training.lr_scale for rate in LEARNING_RATES[training.optimizer])
    return Range("train.lr", low, high, log=True)


def _is_large_with_scarce_data(workload: Workload, frozen_norms: bool) -> bool:
    """Whether a large image model has few examples, which its batch norms, if any, say it was not trained on."""
    original, params = workload.original, workload.baseline.metrics.params
    if regime_of(params, len(original.train)) == "ample_data":
        return False
    has_norms = any(isinstance(module, nn.BatchNorm2d) for module in original.model.modules())
    takes_images = any(leaf.ndim == 4 for leaf in tree_leaves(original.inputs(1)))
    return takes_images and (frozen_norms or not has_norms)


def searched_hyperparameters(workload: Workload) -> tuple[Choice | Range, ...]:
    """The config's, and the learning rate unless the config sets it or leaves the optimizer open."""
    config, training = workload.config, workload.training
    searched = config.hyperparameters()
    if training is None:
        return tuple(filter(acts_before_training, searched))
    if config.train.lr is not None or config.searched("train.optimizer"):
        return searched
    return (*searched, _searched_rates(training))


def optional_hyperparameters(workload: Workload) -> tuple[Choice | Range, ...]:
    """An MLP's batch size and optimizer, unless the config binds them. The default is the middle, or the first."""
    config, training = workload.config, workload.training
    if training is None or not training.is_table_mlp:
        return ()
    settings = config.train
    optional: list[Choice | Range] = []
    # Such a step is mostly Python's time, so a larger batch and Muon cost it little.
    if "batch_size" not in settings.model_fields_set and settings.accumulate == 1 and not settings.stop.steps:
        optional.append(
            Range(
                "train.batch_size",
                settings.batch_size // _BATCH_FACTOR,
                settings.batch_size * _BATCH_FACTOR,
                log=True,
                integer=True,
            )
        )
    if settings.optimizer == "auto":
        # By name, since `auto` would stand for another once a policy is applied with its tuned batch.
        optional.append(
            Choice("train.optimizer", (training.optimizer, "adamw" if training.optimizer == "muon" else "muon"))
        )
    return tuple(optional)


def trial_bytes(workload: Workload) -> int:
    """About the memory that a trial takes."""
    settings, original, training = workload.config.train, workload.original, workload.training
    total = _WORKER_BYTES + _MODEL_COPIES * workload.baseline.file.size_bytes
    activations = sum(each.outputs * prod(each.positions) * each.repeats for each in workload.structure.layers.values())
    batch_size = training.batch_size if training else settings.batch_size
    total += _BYTES_FOR_AN_ACTIVATION * activations * batch_size / settings.accumulate
    total += _BYTES_FOR_A_REFIT_TARGET * activations * workload.wide_sample_size
    if training and training.teacher:
        total += Teacher(Session(training.teacher), original.train, training.memory, len(training.features)).nbytes
    if workload.config.cluster.storage:
        # What comes from there is each trial's own, and is there twice while it loads.
        arrays = tree_leaves([original.train.arrays, original.validation.arrays])
        total += 2 * sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    return int(total)
