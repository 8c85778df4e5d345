"""Applies the pruning half of a policy to one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from automc.core import Policy, Surgery
from automc.graph import Structure, operate
from automc.policies._ranking import Ranking
from automc.policies._repair import Repairer


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    surgery: Surgery
    outputs: Any
    """On the pruner's sample."""


class Pruner:
    def __init__(self, model: nn.Module, structure: Structure, sample: Any) -> None:
        self._model, self._structure = model, structure
        self._repairer = Repairer(model, structure, sample)
        self.outputs = self._repairer.outputs
        """The unpruned model's, on the sample."""

    def apply(self, policy: Policy, rankings: Mapping[str, Ranking], local: bool = False) -> Pruned:
        """A new model. With `local`, only the layers next to a cut are refitted, which is quicker."""
        structure = self._structure
        blocks = tuple(name for name in policy.removed_blocks if name in structure.blocks)
        gone = {layer for name in blocks for layer in structure.blocks[name].layers}
        removed = {
            name: np.array(rankings[name].order[: group.width - policy.layers[name].channels])
            for name, group in structure.groups.items()
            if name in policy.layers and policy.layers[name].channels < group.width
        }
        surgery = structure.surgery(removed, blocks)
        model = operate(self._model, surgery)

        names = list(structure.layers)
        touched = {layer for name in removed for layer in structure.groups[name].readers}
        for name in blocks:
            after = names.index(structure.blocks[name].layers[-1]) + 1
            touched.update(names[after : after + len(structure.blocks[name].layers)])
        if touched and not local:
            touched.update(names[min(map(names.index, touched)) :])
        kept_outputs = {name: axes[0] for name in names if 0 in (axes := surgery.kept.get(f"{name}.weight", {}))}
        return Pruned(model, surgery, self._repairer.refit(model, touched - gone, kept_outputs))
