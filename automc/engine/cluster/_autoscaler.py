"""Asks for nodes where a cluster has scaled to zero.

The demand is a placement group. `request_resources` would replace other jobs' requests, and outlive a killed driver.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from automc.config import Config
from automc.core import InputError

_SHARE_OF_THE_TIME, _LONGEST_SECONDS = 0.5, 600.0


@contextmanager
def scaled_from_zero(config: Config, on_wait: Callable[[str], None]) -> Iterator[None]:
    """If no node has a CPU, waits for those that the trials need, and keeps them until the block ends."""
    if _addresses_with_cpus():
        yield
        return
    on_wait("Waiting for the cluster to add nodes")
    bundles, seconds = _demand(config), min(_SHARE_OF_THE_TIME * config.search.time, _LONGEST_SECONDS)
    end = monotonic() + seconds
    with _reserved(bundles) as group:
        # In short waits, so that Ctrl-C is noticed.
        while not group.wait(1):
            if monotonic() > end:
                raise InputError(
                    f"No node of the cluster had a CPU for trials, and in {seconds:.0f} s too few came. "
                    "Add nodes, or check that the autoscaler's limits allow search.parallel and train.workers."
                )
    # The autoscaler would take idle nodes away again while the model is being prepared.
    with _reserved([{f"node:{address}": 0.001} for address in _addresses_with_cpus()]):
        yield


def _demand(config: Config) -> list[dict[str, float]]:
    """A bundle for each process. `auto` counts as one."""
    trials, workers = (1 if count == "auto" else count for count in (config.search.parallel, config.train.workers))
    gpus = workers if config.train.device == "cuda" else 0
    cpus: dict[str, float] = {"CPU": config.target.threads}
    return [cpus | {"GPU": 1}] * gpus + [cpus] * (trials * workers - gpus)


def _addresses_with_cpus() -> set[str]:
    return {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}


@contextmanager
def _reserved(bundles: list[dict[str, float]]) -> Iterator[PlacementGroup]:
    group = placement_group(bundles)
    try:
        yield group
    finally:
        remove_placement_group(group)
