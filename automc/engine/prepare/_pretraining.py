"""`pretrain`: trains the baseline of a model that comes without weights."""

from dataclasses import replace

from automc.engine.prepare._inputs import Inputs
from automc.engine.trial._training_settings import autocast_dtype_of, device_of, optimizer_of, recipe_of
from automc.graph import count_macs
from automc.models import load_weights
from automc.trainers import TrainLimits, train

_MOST_OF_THE_TIME = 0.5


def pretrain(inputs: Inputs, saved: bytes | None, seconds_left: float) -> Inputs:
    """Changes the original model in place. `saved` are the weights that an earlier invocation trained."""
    config, original, model = inputs.config, inputs.original, inputs.original.model
    assert config.pretrain
    if saved:
        load_weights(model, saved)
        return replace(inputs, trained_here=True)
    epochs, device = config.pretrain.epochs, device_of(config)
    recipe = recipe_of(config, optimizer_of(config, model, count_macs(model, original.inputs(2))))
    half = autocast_dtype_of(config, model, original.inputs(max(recipe.batch_size // recipe.accumulate, 2)), device)
    limits = TrainLimits(_MOST_OF_THE_TIME * seconds_left, epochs * len(original.train))
    *_, report = train(model, original.train, inputs.task, None, replace(recipe, half=half, device=device), limits)
    done = report.examples / len(original.train)
    warnings = inputs.warnings
    if done < epochs:
        warnings += (f"pretrain stopped after {done:.1f} of its {epochs:g} epochs, having used half of search.time.",)
    return replace(inputs, trained_here=True, warnings=warnings)
