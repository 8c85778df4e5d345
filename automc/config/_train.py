"""The config's `train` and `pretrain` sections."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from automc.config._fields import (
    Count,
    CountOrAuto,
    NonNegative,
    Number,
    Positive,
    Seconds,
    Section,
    SubkeyError,
    expecting,
)


class StopConfig(Section):
    """A fine-tune ends at the first of these, of `train.epochs` and of its share of the search's time."""

    steps: Count | None = None
    """Batches."""
    time: Seconds | None = None
    """Time spent training."""
    score: Number | None = None
    """A validation score that is good enough."""
    patience: Count | None = None
    """Epochs without a better validation score. The best epoch's weights are kept."""


class TrainConfig(Section):
    """Fine-tuning."""

    backend: Literal["auto", "ray", "local"] = "auto"
    """`ray` is Ray Train. `auto` is too, unless there is one worker. `local` has one."""
    workers: CountOrAuto = "auto"
    """For each trial. `auto` is one, and for the long fine-tune one on each GPU, or on each node that it can use."""
    epochs: Annotated[NonNegative | Literal["auto"], expecting("a number from 0, or auto")] = "auto"
    """For each trial but a search's long fine-tune. `auto` follows the time left, and 0 never trains."""
    batch_size: Count = 64
    """Over all workers. If not set, fewer for a text encoder or a large image model, and tuned for an MLP."""
    optimizer: Literal["auto", "muon", "sgd", "adam", "adamw"] = "auto"
    """Or `muon`, `sgd`, `adam`, `adamw`."""
    lr: Positive | None = None
    """By default one that suits the optimizer, which is [tuned](search.md#tuning-the-training) where that pays."""
    weight_decay: NonNegative = 1e-4
    """Decoupled, except for `sgd` and `adam`."""
    stop: StopConfig = StopConfig()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` trains on GPUs where the cluster has them, one for each worker."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Or `float32`, or [mixed precision](training.md#precision) in `bfloat16` or `float16`."""
    accumulate: Count = 1
    """Saves memory: each worker takes its share of a batch in this many parts."""
    recompute: bool = False
    """Saves memory: activations are computed again in the backward pass."""

    @model_validator(mode="after")
    def _backend_has_the_workers(self) -> Self:
        if self.backend == "local" and self.workers not in ("auto", 1):
            raise SubkeyError("workers", f"the local backend has one worker; {self.workers} need train.backend=ray")
        return self


class PretrainConfig(Section):
    """Trains the baseline first, for a model without weights."""

    epochs: Positive
    """Trains the baseline first, with `train`'s settings, on this machine, in at most half of the time."""
