from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from automc.trainers._relay import relayed


@dataclass(frozen=True)
class Workers:
    count: int
    cpus: int
    """For each."""
    gpus: int = 0

    @property
    def resources(self) -> dict[str, int]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})


def reports_from_workers(work: Callable[[], Iterator[Any]], workers: Workers) -> Iterator[Any]:
    """Runs `work` on Ray Train's workers, and yields what the first of them yields.

    A cluster that has lost nodes gets as many workers as it still has room for. The global batch stays the same.
    """
    # Ray Train is slow to import, and seldom used.
    import ray
    from ray.util.queue import Queue
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from automc.trainers._ray_train import await_the_dead, room_for, run_on_ray_train

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    await_the_dead()
    workers = workers if room_for(workers) else replace(workers, cpus=1)
    workers = replace(workers, count=max(min(workers.count, room_for(workers)), 1))

    def run() -> None:
        for report in work():
            if dist.get_rank() == 0:
                queue.put(report)

    try:
        yield from filter(None, relayed(lambda: run_on_ray_train(run, workers), queue))
    finally:
        queue.shutdown(force=True)
