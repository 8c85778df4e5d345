"""The keys under which measurements of a model are cached."""

from hashlib import sha256

from torch.utils._pytree import tree_leaves

from automc.engine.prepare._inputs import Inputs
from automc.engine.trial._workload import Baseline
from automc.models import weights_digest

_IDENTITY_KEYS = ("model.source", "model.args", "model.normalisation", "model.decode", "task", "data")


def model_key(inputs: Inputs, baseline: Baseline) -> list[str]:
    """What a measurement of the model on its data depends on."""
    weights = weights_digest(inputs.original.model) if inputs.trained_here else inputs.identity["model.weights"]
    # A model that was passed from Python has no source, and only its answers show that `forward` has changed.
    answers = sha256(b"".join(output.numpy().tobytes() for output in tree_leaves(baseline.outputs))).hexdigest()
    named = [inputs.identity.get(key, "") for key in _IDENTITY_KEYS]
    return [*named, weights, answers, repr(inputs.config.data.image.size)]
