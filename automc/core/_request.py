from dataclasses import dataclass

from automc.core._policy import Policy


@dataclass(frozen=True)
class ApplyRequest:
    """What `automc apply` is asked for. An amount that is given replaces the policy's, in every layer."""

    policy: Policy
    prune: float | None = None
    bits: int | None = None
    sparsity: float | None = None
