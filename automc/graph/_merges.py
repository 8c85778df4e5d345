"""Finds the residual blocks whose two convolutions can be merged into one."""

from collections.abc import Mapping
from dataclasses import replace

from automc.core import Block, Layer, Merge, PruningPlan
from automc.graph._blocks import Branch
from automc.graph._trace import Value

_FORM = ["conv2d", "relu", "conv2d"]
_KEEPING_THE_SIGN = ("max_pool2d", "dropout")


def with_merges(blocks: Mapping[str, Block], branches: list[Branch], layers: Mapping[str, Layer]) -> dict[str, Block]:
    """The blocks, each with its merge if it has one."""
    found = dict(blocks)
    for branch in branches:
        # Any other block is named after its first module, and would change its name when that goes.
        block = blocks.get(branch.scope[-1])
        if block and block.layers == branch.layers and (merge := _merge_of(branch, layers)):
            found[block.name] = replace(block, merge=merge)
    return found


def _merge_of(branch: Branch, layers: Mapping[str, Layer]) -> Merge | None:
    """The ReLU may be in the block's own code, and so has to stay. It changes nothing if the input has had one."""
    steps = [call for call in branch.calls if call.name != "batch_norm"]
    if [call.name for call in steps] != _FORM or not _is_rectified(steps[0].inputs[0]):
        return None
    first, last = (layers[name] for name in branch.layers)
    is_plain = all(each.groups == each.calls == max(each.stride) == 1 and not each.tied for each in (first, last))
    if not is_plain or branch.last != last.name or last.inputs < first.inputs or first.positions != last.positions:
        return None
    # A ReLU that works in place must not be given the shortcut itself.
    skipped = PruningPlan(skipped={first.name: "copy"})
    if first.norm:
        skipped.skipped[first.norm] = "input"
    return Merge(first.name, last.name, skipped)


def _is_rectified(value: Value) -> bool:
    call = value.producer
    while call and call.name in _KEEPING_THE_SIGN:
        call = call.inputs[0].producer
    return call is not None and call.name == "relu"
