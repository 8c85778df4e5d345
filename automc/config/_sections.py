from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from automc.config._fields import (
    ActivationBits,
    Count,
    CountOrAuto,
    ModelSource,
    NonNegative,
    Number,
    OneOrMore,
    Positive,
    Ratios,
    Reference,
    Seconds,
    Section,
    SubkeyError,
    Text,
    WeightBits,
    Whole,
    expecting,
)
from automc.config._problems import unknown_key, validated
from automc.config._units import LIMIT_UNITS, Limit, parse_limit

CostName = Literal["latency", "macs", "flops", "params", "size"]
OBJECTIVES = ("minimize", "maximize", "reward")


class ModelConfig(Section):
    """The model to compress: `source(**args)`, with `weights` loaded."""

    source: ModelSource | None = None
    args: dict[str, Any] = Field(default_factory=dict)
    weights: Path | None = None


class ImageConfig(Section):
    """How an image becomes the model's input."""

    size: Count | None = None
    mean: Annotated[tuple[Number, ...], Field(min_length=1), OneOrMore] | None = None
    std: Annotated[tuple[Positive, ...], Field(min_length=1), OneOrMore] | None = None
    channels: Literal[1, 3] | None = None
    resize: Literal["crop", "stretch"] = "crop"
    crop: Annotated[Positive, Field(le=1)] = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    @model_validator(mode="after")
    def _statistics_agree(self) -> Self:
        means, stds = len(self.mean or ()), len(self.std or ())
        if means != stds:
            raise ValueError(f"mean and std need equally many values, but have {means} and {stds}")
        if means > 1 and self.channels not in (None, means):
            raise ValueError(f"mean and std have {means} values, but channels is {self.channels}")
        return self

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Fills in the keys that the user did not write."""
        written = self.model_dump(exclude_unset=True, exclude_none=True)
        return validated(type(self), {**defaults, **written}, "data.image.")


class DataConfig(Section):
    """The examples: files, or a `source` that returns datasets."""

    train: Text | None = None
    validation: Text | None = None
    test: Text | None = None
    label: Annotated[tuple[Text, ...], Field(min_length=1), OneOrMore] = ("label",)
    features: Annotated[tuple[Text, ...], OneOrMore] = ()
    text: Annotated[tuple[Text, ...], Field(max_length=2), OneOrMore] = ()
    max_length: Annotated[Whole, Field(ge=4)] | None = None
    group: Text | None = None
    classes: (
        Annotated[tuple[Annotated[Whole | str, expecting("a whole number or text")], ...], Field(min_length=2)] | None
    ) = None
    image: ImageConfig = ImageConfig()
    augment: Annotated[tuple[Literal["crop", "flip"], ...], OneOrMore] = ()
    source: Reference | None = None

    @property
    def unlabelled(self) -> bool:
        return self.label == ("none",)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.text and self.features:
            raise SubkeyError("text", "stands instead of data.features; give one kind")
        if self.max_length and not self.text:
            raise SubkeyError("max_length", "is for data.text, which is not set")
        if self.group and self.validation:
            raise SubkeyError("group", "steers the default split, and there is none beside data.validation")
        if self.source and (self.train or self.validation or self.test):
            raise SubkeyError("source", "stands instead of data.train, data.validation and data.test; give one kind")
        for label, count in Counter(self.classes or ()).items():
            if count > 1:
                raise SubkeyError("classes", f"{label!r} is listed {count} times")
        return self


class GoalConfig(Section):
    """One objective, and any constraints."""

    minimize: CostName | None = None
    maximize: Literal["score"] | None = None
    reward: Reference | None = None
    max_drop: Annotated[NonNegative, expecting("a number of points from 0, such as 1.5")] | None = None
    limits: dict[CostName, Limit] = Field(default_factory=dict)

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


class TargetConfig(Section):
    """How the exported file is run and timed."""

    runtime: Literal["onnxruntime"] = "onnxruntime"
    threads: Count = 1
    batch_size: Count = 1


class SpaceConfig(Section):
    """The compression that may be chosen."""

    channels: bool = True
    blocks: bool = True
    bits: Annotated[Literal["auto"] | WeightBits, expecting("auto, or bit-widths from 2 to 8, or 32")] = "auto"
    activation_bits: Annotated[
        Literal["auto"] | ActivationBits, expecting("auto, or bit-widths from 4 to 8, or 32")
    ] = "auto"
    sparsity: Annotated[
        Literal["auto"] | StrictBool | Ratios, expecting("auto, true, false, or shares of zeros from 0 to 0.99")
    ] = "auto"
    exclude: Annotated[tuple[Text, ...], OneOrMore] = ()


class MethodsConfig(Section):
    """How a policy is applied."""

    prune: Literal["reconstruct", "magnitude", "lasso", "proximal", "discrimination"] = "reconstruct"
    quantize: Literal["uniform", "codebook"] = "uniform"
    granularity: Annotated[
        Literal["channel", "tensor"] | Annotated[Whole, Field(ge=4)],
        expecting("channel, tensor, or the number of weights in a bucket, from 4"),
    ] = "channel"
    sparsity: Literal["unstructured", "2:4"] = "unstructured"
    distill: bool = True
    temperature: Positive = 4.0


class SearchConfig(Section):
    """Who chooses the policies, and for how long."""

    controller: Annotated[
        Literal["auto", "tpe", "gp", "cmaes", "nsga2", "ddpg", "random"] | Reference,
        expecting("auto, tpe, gp, cmaes, nsga2, ddpg, random or file.py:MyController"),
    ] = "auto"
    time: Seconds = 1200.0
    trials: Count | None = None
    parallel: CountOrAuto = "auto"
    start_from: Path | None = None


class TrainConfig(Section):
    """Fine-tuning."""

    backend: Literal["auto", "ray", "local"] = "auto"
    workers: CountOrAuto = "auto"
    epochs: Annotated[NonNegative | Literal["auto"], expecting("a number from 0, or auto")] = "auto"
    batch_size: Count = 64
    optimizer: Literal["auto", "muon", "sgd", "adam", "adamw"] = "auto"
    lr: Positive | None = None
    weight_decay: NonNegative = 1e-4

    @model_validator(mode="after")
    def _backend_has_the_workers(self) -> Self:
        if self.backend == "local" and self.workers not in ("auto", 1):
            raise SubkeyError("workers", f"the local backend has one worker; {self.workers} need train.backend=ray")
        return self


class PretrainConfig(Section):
    """Trains the baseline first, for a model without weights."""

    epochs: Positive


class ClusterConfig(Section):
    """The Ray cluster to join. Without an address, a private one starts on this machine."""

    address: Text | None = Field(default=None, repr=False)


class TrackingConfig(Section):
    """The MLflow store."""

    uri: Text | None = Field(default=None, repr=False)
