"""Finds the machine that files are timed on."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from automc.config import Config
from automc.core import InputError
from automc.data import available_memory
from automc.engine.cluster._placement import Node, place_search
from automc.runtimes import LatencyTimer, runtime_of


def is_connected() -> bool:
    """Whether this process has joined a Ray cluster. It does not import Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def reaching_the_target(
    config: Config, uses_cluster: bool, on_wait: Callable[[str], None] = lambda _: None
) -> Iterator[LatencyTimer]:
    """Joins the cluster, if there is one, and refuses what it or this machine cannot do."""
    target = config.target
    runtime_of(target).check()
    # A caller who has connected to a cluster already gets that one.
    joins = config.cluster.address or is_connected()
    if not uses_cluster:
        yield LatencyTimer(target)
    elif not joins:
        if target.resource:
            raise InputError("target.resource names a node of a cluster, but cluster.address is not set")
        # torch also counts GPUs that it cannot start.
        gpus = torch.cuda.device_count() if config.train.device != "cpu" and torch.cuda.is_available() else 0
        place_search(config, [Node(os.cpu_count() or 1, gpus, available_memory())])
        yield LatencyTimer(target)
    else:
        # Ray takes seconds to import, which bad input and a finished run need not wait for.
        from automc.engine.cluster._autoscaler import scaled_from_zero
        from automc.engine.cluster._connection import connect, live_nodes
        from automc.engine.cluster._remote_timer import RemoteLatencyTimer

        with connect(config.cluster.address), scaled_from_zero(config, on_wait):
            place_search(config, live_nodes())
            yield RemoteLatencyTimer.of(target) if target.resource else LatencyTimer(target)
