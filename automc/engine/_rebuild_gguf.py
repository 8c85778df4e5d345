"""Rebuilds a language model from its GGUF file, as a module of transformers."""

from pathlib import Path

from torch import nn

from automc.core import Artifact, InputError, block_of
from automc.engine.prepare.language._baseline import CONFIG_FILE
from automc.models.language import layout_of, stored_config, with_weights
from automc.runtimes.gguf import gguf_format, llama, unpack


def rebuild_language_model(folder: Path, artifact: Artifact) -> nn.Module:
    """The model with exactly the weights that its GGUF file holds. No code of the folder's is run."""
    llama()
    if CONFIG_FILE not in artifact.extras:
        raise InputError(f"{folder} is not a whole model's folder: it lacks {CONFIG_FILE}.")
    config = stored_config(artifact.extras[CONFIG_FILE].read(), folder / CONFIG_FILE)
    layout = layout_of(config)
    removed = frozenset(range(layout.blocks)) - {block_of(name) for name in artifact.policy.layers}
    stored = gguf_format(folder.name, config, layout, None).read(artifact.file, removed)
    tensors = {name: unpack(kind, fetch()) if kind else fetch() for name, kind, fetch in stored}
    return with_weights(config, tensors)
