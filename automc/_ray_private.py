"""All that automc takes from Ray's private modules and methods, in Ray 2.56 to 2.61. Check it on each upgrade.

Each function imports what it needs, since Ray is slow to import and `automc status` seldom uses it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

_SYSTEM_CONFIG = {
    # Only the dashboard reads these.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    # Tune's and Train's actors have runtime environments of their own, so they cannot use a spare worker.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


def machine_limits() -> tuple[int, int]:
    """The CPUs and the bytes of memory that this process's cgroup allows."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True)), get_system_memory()


def reread_authentication() -> None:
    """Ray caches the first authentication mode and token that it reads from the environment."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def loopback_node(folder: Path, sockets: Path, cpus: int, object_store_bytes: int) -> Iterator[tuple[str, int]]:
    """Starts a head node without a dashboard, and yields its address and its raylet's pid. The caller must kill it."""
    from ray._common.network_utils import get_localhost_ip
    from ray._private import ray_constants, utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        """A head node that starts no API server.

        With `include_dashboard=False` its server still starts, to query cloud metadata and send a usage report.
        """

        def start_api_server(self, **_: Any) -> None:
            pass

    # Without clustering Ray binds to loopback, and does not probe for a route to find its address.
    # It reads the variable on import, which in this process has already happened.
    with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        parameters = RayParams(
            node_ip_address=get_localhost_ip(),
            num_cpus=cpus,
            # Ray asks a metadata server about any TPU that it finds.
            resources={"TPU": 0},
            object_store_memory=object_store_bytes,
            temp_dir=str(folder),
            raylet_socket_name=str(sockets / "raylet"),
            plasma_store_socket_name=str(sockets / "store"),
            no_monitor=True,
            include_log_monitor=False,
            _system_config=dict(_SYSTEM_CONFIG),
        )
        # The raylet insists on a dashboard agent. That of a minimal install serves nothing and collects nothing.
        with patch.object(utils, "get_dashboard_dependency_error", ImportError):
            node = NodeWithoutDashboard(parameters, head=True, shutdown_at_exit=False)
        (raylet,) = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
        yield node.gcs_address, raylet.process.pid


def running_cluster_address() -> str:
    """What `ray.init("auto")` would connect to."""
    from ray._private.services import get_ray_address_from_environment

    return get_ray_address_from_environment("auto", None)


def host_and_port(address: str) -> tuple[str, str]:
    """An address's host and port. Both are empty if the address has no port."""
    from ray._common.network_utils import parse_address

    return parse_address(address) or ("", "")


def is_loopback(host: str) -> bool:
    from ray._common.network_utils import is_localhost

    return is_localhost(host)


def local_node_ids() -> set[str]:
    """The ids of the nodes that run on this machine."""
    from ray._private.services import find_node_ids

    return find_node_ids()


def free_resources() -> dict[str, dict[str, float]]:
    """What each node has left, by its id."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def session_folder() -> Path:
    """The folder that this node's Ray keeps its files in."""
    from ray._private.worker import global_worker

    return Path(global_worker.node.get_session_dir_path())


def job_client(url: str, timeout: float) -> Any:
    """A `JobSubmissionClient` whose requests time out, and which can list the cluster's `nodes()`."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        """A job client whose requests time out. Ray's own would wait for ever."""

        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, **{"timeout": timeout} | options)

        def nodes(self) -> list[dict[str, Any]]:
            answer = self._do_request("GET", "/api/v0/nodes", params={"limit": 10_000})
            answer.raise_for_status()
            return answer.json()["data"]["result"]["result"]

    return Client(url)


def release_abandoned_cores() -> None:
    """A Train run whose caller was killed keeps its cores. Train's own cleaner needs the dashboard to notice."""
    import ray
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import PlacementGroupTableData
    from ray.util.placement_group import PlacementGroup

    job = ray.get_runtime_context().get_job_id()
    for row in state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(row)
        if group.state != group.REMOVED and group.creator_actor_dead and group.creator_job_id.hex() == job:
            creator = ray.ActorID(group.creator_actor_id)
            if not creator.is_nil() and state.actor_table(creator.hex()).get("ActorClassName") == "TrainController":
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def lean_trainer(train: Callable[[], Any], scaling_config: Any, run_config: Any) -> Any:
    """A `TorchTrainer` that sets up no process group, and starts two helper processes where Ray's starts six.

    Each helper spends seconds importing `ray.train`. The classes are local, so they are pickled by value, and Train's
    controller imports neither automc nor, without GPUs, torch.
    """
    from ray.train import BackendConfig
    from ray.train.torch import TorchConfig, TorchTrainer
    from ray.train.v2._internal.callbacks import AcceleratorSetupCallback
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    class OwnProcessGroup(BackendConfig):
        """A backend config that sets nothing up. `TorchTrainer` only reads the name."""

        backend = "gloo"

    class ScalingPolicy(FixedScalingPolicy):
        """A scaling policy without the actor that shares a cluster between Train and Ray Data."""

        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

        def _cancel_resource_request(self) -> None:
            pass

    class Trainer(TorchTrainer):
        """A trainer without the callbacks that serve datasets, checkpoints and the dashboard."""

        def _create_default_callbacks(self) -> list[Any]:
            # Given the torch backend's config, it shows the workers of a node each other's GPUs.
            return [AcceleratorSetupCallback(sharing, self.scaling_config)]

        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            arguments["scaling_policy"] = ScalingPolicy(self.scaling_config)
            return super()._initialize_and_run_controller(**arguments)

        def _register_sigint_handler(self, controller: Any) -> None:
            """Train's handler would turn Ctrl-C into exit status 0, and stay installed after the run."""

    sharing = TorchConfig() if scaling_config.use_gpu else OwnProcessGroup()
    return Trainer(train, torch_config=OwnProcessGroup(), scaling_config=scaling_config, run_config=run_config)
