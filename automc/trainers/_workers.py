"""Training that runs outside the calling thread, and whose reports come back through a queue."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty
from threading import Thread
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Workers:
    """The processes that share one fine-tune, and the resources of each."""

    count: int
    cpus: int
    gpus: int = 0

    @property
    def resources(self) -> dict[str, int]:
        if self.gpus:
            return {"CPU": self.cpus, "GPU": self.gpus}
        return {"CPU": self.cpus}


def reports_from_workers(work: Callable[[], Iterator[Any]], workers: Workers) -> Iterator[Any]:
    """Runs `work` on Ray Train's workers, and yields what the first of them yields.

    A cluster that has lost nodes gets as many workers as it still has room for. The global batch stays the same.
    """
    # Ray Train is slow to import, and seldom used.
    import ray
    from ray.util.queue import Queue
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from automc.trainers._ray_train import room_for, run_on_ray_train, wait_for_lost_nodes

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    wait_for_lost_nodes()
    if not room_for(workers.resources):
        workers = replace(workers, cpus=1)
    count = max(min(workers.count, room_for(workers.resources)), 1)

    def run() -> None:
        for report in work():
            if dist.get_rank() == 0:
                queue.put(report)

    try:
        yield from filter(None, run_in_thread(lambda: run_on_ray_train(run, count, workers.resources), queue))
    finally:
        queue.shutdown(force=True)


def run_in_thread(work: Callable[[], object], queue: Any) -> Iterator[Any]:
    """Runs `work` in a thread, yields what it puts in the queue, and then yields its value."""
    result: Future[object] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    while not (result.done() and queue.empty()):
        with suppress(Empty):
            yield queue.get(timeout=_POLL_SECONDS)
    yield result.result()
