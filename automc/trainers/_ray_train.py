"""Run a function on the workers of a Ray Train `TorchTrainer`.

A stock `fit` starts six helper processes beside its workers, mostly one after another, and each spends seconds
importing `ray.train`. The subclasses here leave out the four that this use does not need.
"""

import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import psutil
import ray
import torch
import torch.distributed as dist
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray import cloudpickle
from ray._common.network_utils import is_localhost
from ray._private.state import state
from ray.core.generated.gcs_pb2 import PlacementGroupTableData
from ray.train import BackendConfig, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from automc.core import AutomcError, InputError
from automc.trainers._workers import Workers

T = TypeVar("T")

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
_NOTICING_SECONDS = 60

_TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # How long to queue for cores that other trials hold.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
}


def run_on_ray_train(work: Callable[[], T], workers: Workers) -> T:
    """Run `work` on every worker, with `torch.distributed` initialised, and return rank 0's value.

    The caller should reserve no CPU itself.
    """
    # Ray would wait for nodes that may never come.
    if (room := room_for(workers)) < workers.count:
        each = " and ".join(f"{amount} {name}" for name, amount in workers.resources.items())
        raise InputError(
            f"train.workers asks for {workers.count} with {each} each, but the cluster has room for {room}."
        )
    _release_abandoned_cores()

    def train() -> bytes | None:
        try:
            torch.set_num_threads(workers.cpus)
            _join_process_group("cpu:gloo,cuda:nccl" if workers.gpus else "gloo")
            value = work()
            # Train refuses to return tensors.
            return cloudpickle.dumps(value) if ray.train.get_context().get_world_rank() == 0 else None
        except Exception as error:
            # The original might not survive pickling.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    trainer = _Trainer(
        train,
        torch_config=_OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=workers.count, use_gpu=bool(workers.gpus), resources_per_worker=workers.resources
        ),
        run_config=RunConfig(
            name="train",
            # Train insists on storage, though nothing is checkpointed through it.
            storage_path="/automc",
            storage_filesystem=PyFileSystem(FSSpecHandler(MemoryFileSystem())),
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    )
    try:
        return cloudpickle.loads(trainer.fit().return_value)
    except WorkerGroupError as error:
        causes = "; ".join(f"worker {rank}: {cause}" for rank, cause in error.worker_failures.items())
        raise AutomcError(f"Training failed on {causes}") from error
    except TrainingFailedError as error:
        raise AutomcError(str(error)) from error


def room_for(workers: Workers) -> int:
    """How many such workers the cluster's live nodes could hold."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(min(int(node.get(name, 0) // amount) for name, amount in workers.resources.items()) for node in nodes)


def await_the_dead() -> None:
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


def _release_abandoned_cores() -> None:
    """A run whose caller was killed keeps its cores. Train's own cleaner needs the dashboard to notice."""
    job = ray.get_runtime_context().get_job_id()
    for row in state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(row)
        if group.state != group.REMOVED and group.creator_actor_dead and group.creator_job_id.hex() == job:
            creator = ray.ActorID(group.creator_actor_id)
            if not creator.is_nil() and state.actor_table(creator.hex()).get("ActorClassName") == "TrainController":
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def _join_process_group(backend: str) -> None:
    """As Train's torch backend does, but listening on the node's address alone, which may be loopback."""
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
    if is_localhost(address):
        # Even on loopback, a TCPStore asks a DNS server for its peer's name. The file goes with Ray's own.
        name = broadcast_from_rank_zero(f"store-{uuid4().hex}")
        folder = ray._private.worker.global_worker.node.get_session_dir_path()
        return dist.FileStore(str(Path(folder, name)), size)
    if rank > 0:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, size, False, _RENDEZVOUS_TIMEOUT)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2])
    return dist.TCPStore(host, port, size, True, _RENDEZVOUS_TIMEOUT, master_listen_fd=listener.detach())


class _OwnProcessGroup(BackendConfig):
    """Sets nothing up, since the workers call `_join_process_group`. `TorchTrainer` only reads the name."""

    backend = "gloo"


class _ScalingPolicy(FixedScalingPolicy):
    """Does without the actor that shares a cluster between Train and Ray Data."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The others serve datasets, checkpoints and the dashboard.
        return [AcceleratorSetupCallback(self.backend_config, self.scaling_config)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        # Train takes these settings from the environment only. A user's own stand.
        added = {name: value for name, value in _TRAIN_ENVIRONMENT.items() if name not in os.environ}
        os.environ.update(added)
        # The controller unpickles the classes above. Importing this module to do so would load torch there.
        cloudpickle.register_pickle_by_value(sys.modules[__name__])
        try:
            arguments["scaling_policy"] = _ScalingPolicy(self.scaling_config)
            return super()._initialize_and_run_controller(**arguments)
        finally:
            cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
            for name in added:
                os.environ.pop(name, None)

    def _register_sigint_handler(self, controller: Any) -> None:
        """Train's handler would turn Ctrl-C into exit status 0, and stay installed after the run."""
