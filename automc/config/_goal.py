from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from automc.config._fields import NonNegative, Reference, Section, SubkeyError, expecting
from automc.config._problems import unknown_key
from automc.config._units import LIMIT_UNITS, Limit, parse_limit

CostName = Literal["latency", "macs", "flops", "params", "size"]
OBJECTIVES = ("minimize", "maximize", "reward")


class GoalConfig(Section):
    """One objective, and any constraints."""

    minimize: CostName | None = None
    """The cost to lower: `latency` unless there is another objective. `flops` is 2 × `macs`."""
    maximize: Literal["score"] | None = None
    """Instead of `minimize`: the best score, whichever way the metric runs."""
    reward: Reference | None = None
    """Instead of either: code for `reward(candidate, baseline)`; higher is better."""
    max_drop: Annotated[NonNegative, expecting("a number of points from 0, such as 1.5")] | None = None
    """The score that may be lost, in the metric's units: 1 under `minimize`. `null` is no bound."""
    limits: dict[CostName, Limit] = Field(default_factory=dict)
    """Upper bounds on `latency`, `macs`, `flops`, `params` and `size`."""

    @field_validator("limits", mode="before", json_schema_input_type=dict[CostName, str | float | None])
    @classmethod
    def _parse_limits(cls, written: object) -> object:
        if not isinstance(written, dict):
            return written
        limits = {}
        for cost, value in written.items():
            if cost not in LIMIT_UNITS:
                raise SubkeyError(cost, unknown_key(f"goal.limits.{cost}", [f"goal.limits.{c}" for c in LIMIT_UNITS]))
            try:
                if value is not None:
                    limits[cost] = value if isinstance(value, Limit) else parse_limit(cost, value)
            except ValueError as error:
                raise SubkeyError(cost, str(error)) from None
        return limits

    @model_validator(mode="after")
    def _has_one_objective(self) -> Self:
        objectives = [name for name in OBJECTIVES if getattr(self, name)]
        if len(objectives) > 1:
            raise ValueError(f"takes one objective, but has {' and '.join(objectives)}")
        # Set past pydantic, so that `model_fields_set` still tells these defaults from what the user wrote.
        if not objectives:
            object.__setattr__(self, "minimize", "latency")
        if self.minimize and "max_drop" not in self.model_fields_set:
            object.__setattr__(self, "max_drop", 1.0)
        return self

    def with_custom_reward(self) -> Self:
        """The constraints that the user wrote, with no objective: a reward passed from Python takes its place."""
        max_drop = self.max_drop if "max_drop" in self.model_fields_set else None
        return self.model_copy(update={**dict.fromkeys(OBJECTIVES), "max_drop": max_drop})
