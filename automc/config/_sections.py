"""The sections that need no checks of their own."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from automc.config._fields import (
    ActivationBits,
    Count,
    CountOrAuto,
    NonNegative,
    OneOrMore,
    Positive,
    Ratios,
    Reference,
    Seconds,
    Section,
    Text,
    WeightBits,
    Whole,
    expecting,
)


class SpaceConfig(Section):
    """The compression that may be chosen."""

    channels: bool = True
    """Whether layers may be narrowed."""
    blocks: bool = True
    """Whether residual blocks may be removed."""
    low_rank: Annotated[Literal["auto"] | StrictBool, expecting("auto, true or false")] = "auto"
    """Whether convolutions may be factorised, where the goal has no latency. `auto` is as `channels`."""
    resolution: Annotated[
        Literal["auto", False] | Annotated[tuple[Count, ...], Field(min_length=1), OneOrMore],
        expecting("auto, false, or sizes in pixels"),
    ] = "auto"
    """The sizes at which an image model may run, by the shorter side. The file resizes inside itself."""
    bits: Annotated[Literal["auto"] | WeightBits, expecting("auto, or bit-widths from 2 to 8, 16 or 32")] = "auto"
    """The widths that weights may take: 2 to 8, 32 for float, or 16 on a GPU. `auto` is whatever can help the goal."""
    activation_bits: Annotated[
        Literal["auto"] | ActivationBits, expecting("auto, or bit-widths from 4 to 8, or 32")
    ] = "auto"
    """The same for a layer's input: 4 to 8, or 32. A layer with float weights has a float input."""
    sparsity: Annotated[
        Literal["auto"] | StrictBool | Ratios, expecting("auto, true, false, or shares of zeros from 0 to 0.99")
    ] = "auto"
    """`true`, `false`, or the shares of zeros that a layer may take, as in `[0, 0.5, 0.9]`."""
    exclude: Annotated[tuple[Text, ...], OneOrMore] = ()
    """Names or patterns of layers, or of modules, that stay whole, and float."""


class MethodsConfig(Section):
    """How a policy is applied."""

    prune: Literal["reconstruct", "magnitude", "lasso", "proximal", "discrimination"] = "reconstruct"
    """Or `magnitude`, `lasso`, `proximal`, `discrimination`."""
    quantize: Literal["uniform", "codebook"] = "uniform"
    """Or `codebook`."""
    granularity: Annotated[
        Literal["channel", "tensor"] | Annotated[Whole, Field(ge=4)],
        expecting("channel, tensor, or the number of weights in a bucket, from 4"),
    ] = "channel"
    """The weights that share a step: a `channel`, the `tensor`, or a bucket of N."""
    sparsity: Literal["unstructured", "2:4"] = "unstructured"
    """Or `2:4`."""
    distill: bool = True
    """Whether training imitates the original model."""
    temperature: Positive = 4.0
    """Softens the logits that are imitated. If not set, a search may [tune it](search.md#tuning-the-training)."""
    feature_weight: NonNegative = 1.0
    """Multiplies the [usual weights](training.md#the-loss) of the features that are imitated. Likewise."""
    label_weight: NonNegative = 0.1
    """The weight of the task's own loss, beside the imitated outputs."""


class SearchConfig(Section):
    """Who chooses the policies, and for how long."""

    controller: Annotated[
        Literal["auto", "tpe", "gp", "cmaes", "nsga2", "ddpg", "random", "solver"] | Reference,
        expecting("auto, tpe, gp, cmaes, nsga2, ddpg, random, solver or file.py:MyController"),
    ] = "auto"
    """Or `tpe`, `gp`, `cmaes`, `nsga2`, `ddpg`, `random`, `solver`, or code for an `automc.Controller`."""
    time: Seconds = 1200.0
    """Bounds the whole command."""
    trials: Count | None = None
    """With `time`, whichever ends first."""
    parallel: CountOrAuto = "auto"
    """Trials at once. `auto` is what cores, GPUs and memory allow."""
    start_from: Path | None = None
    """An earlier run folder, whose front is tried first."""
    timeout: Seconds | None = None
    """A trial that shows no progress for this long has hung, and is ended. By default it follows the model's cost."""


class ClusterConfig(Section):
    """The Ray cluster to join. Without an address, a private one starts on this machine."""

    address: Text | None = Field(default=None, repr=False)
    """The head node's `HOST:PORT`, or `auto`. By default a private Ray starts on this machine."""
    storage: Text | None = Field(default=None, repr=False)
    """A URI or a shared folder, through which the model and the data reach the nodes instead of Ray's object store."""
    dashboard: Text | None = Field(default=None, repr=False)
    """The URL of Ray's dashboard, to which `--detach` submits the search."""


class TrackingConfig(Section):
    """The MLflow store."""

    uri: Text | None = Field(default=None, repr=False)
    """By default `MLFLOW_TRACKING_URI`, or else `mlflow.db` beside the run folder."""
    experiment: Text | None = None
    """By default `MLFLOW_EXPERIMENT_NAME`, or else the search's name."""
