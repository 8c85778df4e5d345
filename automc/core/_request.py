"""What a caller asks for beside the config."""

from dataclasses import dataclass
from typing import Any

from automc.core._policy import Policy


@dataclass(frozen=True)
class ApplyRequest:
    """What `automc apply` is asked for. An amount that is given replaces the policy's, in every layer."""

    policy: Policy
    prune: float | None = None
    bits: int | None = None
    sparsity: float | None = None


@dataclass(frozen=True)
class UserObjects:
    """Python objects that take the place of the config's, as yet unchecked."""

    model: Any = None
    data: Any = None
    reward: Any = None
    task: Any = None
