"""`pretrain`: trains the baseline of a model that comes without weights."""

from dataclasses import replace

from automc.core import InputError
from automc.engine._inputs import Inputs
from automc.graph import count_macs
from automc.models import load_weights
from automc.trainers import Distillation, Recipe, Stint, choose_optimizer, default_rate, train

_MOST_OF_THE_TIME = 0.5


def pretrain(inputs: Inputs, saved: bytes | None, seconds_left: float) -> Inputs:
    """Changes the subject's model in place. `saved` are the weights that an earlier invocation trained."""
    config, subject = inputs.config, inputs.subject
    assert config.pretrain
    if saved:
        load_weights(subject.model, saved)
        return replace(inputs, trained_here=True)
    if not subject.train.labelled:
        raise InputError("pretrain needs training data with labels")
    settings, epochs = config.train, config.pretrain.epochs
    optimizer: str = settings.optimizer
    if optimizer == "auto":
        optimizer = choose_optimizer(subject.model, count_macs(subject.model, subject.inputs(2)), settings.batch_size)
    lr = settings.lr or default_rate(optimizer)
    recipe = Recipe(optimizer, lr, settings.weight_decay, settings.batch_size, Distillation(1.0), config.seed)
    stint = Stint(_MOST_OF_THE_TIME * seconds_left, epochs * len(subject.train))
    *_, report = train(subject.model, subject.train, inputs.task, None, recipe, stint)
    done = report.examples / len(subject.train)
    warning = f"pretrain stopped after {done:.1f} of its {epochs:g} epochs, having used half of search.time."
    return replace(inputs, trained_here=True, warnings=inputs.warnings + (warning,) * (done < epochs))
