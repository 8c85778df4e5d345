"""What can be pruned in a model. Each group and each block is proved by trying it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from automc.core import Block, Group, PruningPlan, Structure, first_line, narrowing
from automc.graph._blocks import Branch, find_branches
from automc.graph._channels import LaneMap
from automc.graph._features import find_features
from automc.graph._groups import find_groups
from automc.graph._layers import find_layers
from automc.graph._plan import apply_plan
from automc.graph._trace import stored_tensors, trace
from automc.models import forward


def analyse(model: nn.Module, example: Any) -> Structure:
    """`example` is a batch of two or more, so that a reshape which spills into the batch axis is noticed."""
    calls, returned, paired = trace(model, example)
    lanes = LaneMap(calls)
    shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
    groups, left_whole = find_groups(lanes)
    branches = find_branches(calls)
    experiment = _Experiment(model, example)
    for group in list(groups.values()):
        try:
            groups[group.name] = _proved(group, model, shapes, lanes, experiment)
        except Exception as error:  # The user's forward may raise anything.
            left_whole[group.name] = f"the model fails once it is narrowed: {first_line(error)}"
            del groups[group.name]
    blocks = [block for branch in branches if branch.modules and (block := _removable(branch, paired, experiment))]
    return Structure(
        layers=find_layers(model, calls, len(tree_leaves(example)[0])),
        groups=groups,
        blocks={block.name: block for block in blocks},
        branch_ends=frozenset(branch.last for branch in branches if branch.last),
        features=find_features(returned, calls, {call for branch in branches for call in branch.calls}, lanes),
        left_whole=left_whole,
        shapes=shapes,
    )


class _Experiment:
    def __init__(self, model: nn.Module, example: Any) -> None:
        self._model, self._example = model, example
        self._shapes = [output.shape for output in self._outputs(model)]
        try:
            self._outputs(apply_plan(model, PruningPlan()).train())
            self._trains = True
        except Exception:  # The user's forward may raise anything.
            self._trains = False

    def parts_after(self, surgery: PruningPlan) -> list[int]:
        return LaneMap(trace(apply_plan(self._model, surgery), self._example).calls).parts

    def run(self, surgery: PruningPlan) -> list[Tensor]:
        model = apply_plan(self._model, surgery)
        outputs = self._outputs(model)
        if [output.shape for output in outputs] != self._shapes:
            raise ValueError("its output changes shape")
        if self._trains:
            # An auxiliary head runs only in training, where the trace has not seen it.
            self._outputs(model.train())
        return outputs

    @torch.no_grad()
    def _outputs(self, model: nn.Module) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            return forward(model, self._example)


def _proved(
    group: Group, model: nn.Module, shapes: dict[str, tuple[int, ...]], lanes: LaneMap, experiment: _Experiment
) -> Group:
    """Where narrowing alone fails, the module around the layer may state its number of heads, or their total size."""

    def tried(group: Group) -> Group:
        surgery = narrowing({group: np.array([0])}, shapes)
        experiment.run(surgery)
        if lanes.parts and experiment.parts_after(surgery) != lanes.parts:
            raise ValueError("its channels are then divided differently")
        return group

    try:
        return tried(group)
    except Exception:  # The user's forward may raise anything.
        owner = group.name.rpartition(".")[0]
        totals = {rows.size for rows in group.readers.values()}
        counts = {
            f"{owner}.{name}".lstrip("."): value
            for name, value in vars(model.get_submodule(owner)).items()
            if type(value) is int and (value in totals or (value == group.width and name.endswith(("head", "heads"))))
        }
        if group.unit == 1 or not counts:
            raise
        return tried(replace(group, counts=counts))


def _removable(branch: Branch, paired: set[str], experiment: _Experiment) -> Block | None:
    block = None
    try:
        silenced = experiment.run(branch.silenced(paired))
        block = Block(branch.modules[0], branch.layers, branch.silenced(paired))
        # Where the module that makes the sum does nothing else, all of it can go, which also trains faster.
        bypass = PruningPlan(skipped={branch.home: "input"})
        if all(map(torch.equal, experiment.run(bypass), silenced)):
            block = Block(branch.home, branch.layers, bypass)
    except Exception:  # The user's forward may raise anything.
        pass
    return block
