"""Runs a function on the workers of a Ray Train `TorchTrainer`, which form a `torch.distributed` group."""

import os
import socket
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TypeVar
from uuid import uuid4

import psutil
import ray
import torch
import torch.distributed as dist
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray import cloudpickle
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.collective import broadcast_from_rank_zero
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from automc._ray_private import is_loopback, lean_trainer, release_abandoned_cores, session_folder
from automc.core import AutomcError, InputError

T = TypeVar("T")

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
_NOTICING_SECONDS = 60

_TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # How long to queue for cores that other trials hold.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
}


def run_on_ray_train(work: Callable[[], T], count: int, resources: Mapping[str, int]) -> T:
    """Run `work` on every worker, with `torch.distributed` initialised, and return rank 0's value.

    `resources` are each worker's. The caller should reserve no CPU itself.
    """
    # Ray would wait for nodes that may never come.
    if (room := room_for(resources)) < count:
        each = " and ".join(f"{amount} {name}" for name, amount in resources.items())
        raise InputError(f"train.workers asks for {count} with {each} each, but the cluster has room for {room}.")
    release_abandoned_cores()

    def train() -> bytes | None:
        try:
            torch.set_num_threads(resources["CPU"])
            if "GPU" in resources:
                from ray.train.torch import get_device

                # A worker also sees its neighbours' GPUs, which NCCL needs to reach them directly.
                torch.cuda.set_device(get_device())
            _join_process_group("cpu:gloo,cuda:nccl" if "GPU" in resources else "gloo")
            value = work()
            # Train refuses to return tensors.
            return cloudpickle.dumps(value) if ray.train.get_context().get_world_rank() == 0 else None
        except Exception as error:
            # The original might not survive pickling.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    trainer = lean_trainer(
        train,
        scaling_config=ScalingConfig(num_workers=count, use_gpu="GPU" in resources, resources_per_worker=resources),
        run_config=RunConfig(
            name="train",
            # Train insists on storage, though nothing is checkpointed through it.
            storage_path="/automc",
            storage_filesystem=PyFileSystem(FSSpecHandler(MemoryFileSystem())),
            failure_config=FailureConfig(controller_failure_limit=0),
        ),
    )
    # Train takes these settings from the environment only. A user's own stand.
    added = {name: value for name, value in _TRAIN_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        return cloudpickle.loads(trainer.fit().return_value)
    except WorkerGroupError as error:
        causes = "; ".join(f"worker {rank}: {cause}" for rank, cause in error.worker_failures.items())
        raise AutomcError(f"Training failed on {causes}") from error
    except TrainingFailedError as error:
        raise AutomcError(str(error)) from error
    finally:
        for name in added:
            os.environ.pop(name, None)


def room_for(resources: Mapping[str, int]) -> int:
    """How many workers with these resources the cluster's live nodes could hold."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(min(int(node.get(name, 0) // amount) for name, amount in resources.items()) for node in nodes)


def wait_for_lost_nodes() -> None:
    """A node that has just died counts as alive for some seconds more. A task for it ends once Ray has noticed."""
    here = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    ask = ray.remote(num_cpus=0)(lambda: None)
    asked = [
        ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in others
        if node != here
    ]
    ray.wait(asked, num_returns=len(asked), timeout=_NOTICING_SECONDS)


def _join_process_group(backend: str) -> None:
    """Joins the workers' process group.

    Unlike Train's torch backend, it listens on the node's address alone, which may be loopback.
    """
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    address = ray.util.get_node_ip_address()
    # Left alone, gloo takes the address of the host's name, which other nodes often cannot reach.
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    dist.init_process_group(backend, store=_store(address, rank, size), rank=rank, world_size=size)


def _store(address: str, rank: int, size: int) -> dist.Store:
    if is_loopback(address):
        # Even on loopback, a TCPStore asks a DNS server for its peer's name. The file goes with Ray's own.
        name = broadcast_from_rank_zero(f"store-{uuid4().hex}")
        return dist.FileStore(str(session_folder() / name), size)
    if rank > 0:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, size, False, _RENDEZVOUS_TIMEOUT)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2])
    return dist.TCPStore(host, port, size, True, _RENDEZVOUS_TIMEOUT, master_listen_fd=listener.detach())
