"""Finds the feature maps at which a compressed model can be compared with the original."""

from collections.abc import Collection, Mapping

import numpy as np

from automc.graph._channels import LaneMap
from automc.graph._trace import Call, Value

_MOST = 2


def find_features(
    returned: Mapping[str, list[Value]], calls: list[Call], in_branches: Collection[Call], lanes: LaneMap
) -> dict[str, str]:
    """The modules that end the last stages, each with a layer that keeps just the channels that it does.

    A stage is a run of feature maps of one size. The insides of residual branches do not count: they may be removed.
    """
    order = {call: index for index, call in enumerate(calls)}
    # The first layer on a stream is not in a removable block.
    layers = {lanes.roots(ids).tobytes(): name for name, ids in reversed(lanes.layer_outputs.items())}
    once = [(name, values[0]) for name, values in returned.items() if len(values) == 1 and values[0].producer in order]
    stages: dict[tuple[int, ...], tuple[str, str]] = {}
    # Of the modules that return one tensor, the outermost comes last: it is the one that outlives any surgery.
    for name, value in sorted(once, key=lambda pair: (order[pair[1].producer], -len(pair[0]))):  # type: ignore[index]
        ids = lanes.channels(value)
        is_map = np.prod(value.shape[2:]) > 1 and not value.is_output and value.producer not in in_branches
        if is_map and ids is not None and (layer := layers.get(lanes.roots(ids).tobytes())):
            stages.pop(value.shape[2:], None)
            stages[value.shape[2:]] = name, layer
    return dict(list(stages.values())[-_MOST:])
