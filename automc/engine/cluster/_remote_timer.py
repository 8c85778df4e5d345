"""Times files on one node of the cluster, one at a time, whichever node asks."""

from collections.abc import Sequence
from typing import Any, Self
from uuid import uuid4

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from automc.config import TargetConfig
from automc.core import AutomcError, InputError, Kernel, KernelTime
from automc.runtimes import LatencyTimer, Timed, Timing

_LONGEST_SECONDS = 600


def on_node(node: str) -> dict[str, Any]:
    """The options of a task or an actor that must run there, however busy it is."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


class RemoteLatencyTimer(LatencyTimer):
    """A timer whose work is done by one actor, on the target's node."""

    def __init__(self, target: TargetConfig, node: str, name: str) -> None:
        self._arguments = target, node, name
        self._actor: Any = None

    @classmethod
    def of(cls, target: TargetConfig) -> Self:
        """A timer on a node with `target.resource`, or else on this one."""
        nodes = [ray.get_runtime_context().get_node_id()]
        if target.resource:
            nodes = sorted(
                each["NodeID"] for each in ray.nodes() if each["Alive"] and target.resource in each["Resources"]
            )
        if not nodes:
            raise InputError(f"target.resource: no node of the cluster has the resource {target.resource!r}")
        return cls(target, nodes[0], f"timer-{uuid4().hex}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def hardware(self) -> str:
        return self._ask("hardware")

    def in_turn(self, files: Sequence[Timed], seconds: float) -> list[Timing]:
        return self._ask("in_turn", files, seconds)

    def beside(self, file: Timed, references: Sequence[tuple[Timed, float]]) -> list[tuple[float, float]]:
        return self._ask("beside", file, references)

    def kernels(self, kernels: Sequence[Kernel]) -> list[KernelTime]:
        return self._ask("kernels", kernels)

    def _ask(self, method: str, *arguments: Any) -> Any:
        target, node, name = self._arguments
        # The actor starts when it is first needed, and goes with the process that started it.
        for _ in range(2):
            self._actor = (
                ray.remote(LatencyTimer).options(name=name, get_if_exists=True, **on_node(node)).remote(target)
            )
            try:
                return ray.get(getattr(self._actor, method).remote(*arguments), timeout=_LONGEST_SECONDS)
            except GetTimeoutError:
                ray.kill(self._actor)
                raise AutomcError(f"Timing a file took more than {_LONGEST_SECONDS} s") from None
            except RayTaskError as error:
                raise error.cause from None
            except (RayActorError, ActorUnschedulableError) as error:
                cause = str(error).strip().rpartition("\n")[2]
        raise AutomcError(f"The node that times the files does not answer: {cause}")
