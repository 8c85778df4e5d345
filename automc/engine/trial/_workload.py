"""What every trial needs, as one value that is sent to each worker once."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from automc.config import Config
from automc.core import Artifact, ExportSpec, Manifest, ModelFile, Policy, Scheme, Structure
from automc.data import DiskCache, Split
from automc.engine._signature import describe_inputs
from automc.models import forward
from automc.policies import RANKINGS, Ranking
from automc.runtimes import tflite_of
from automc.tasks import Task

_SHAPING_KEYS = ("model.args.", "data.image.size")


def shaping(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters that change the model or its input, and not only its training."""
    return {key: value for key, value in overrides.items() if key.startswith(_SHAPING_KEYS)}


def scheme_of(config: Config) -> Scheme:
    return Scheme(config.methods.quantize, config.methods.granularity, config.methods.sparsity)


def sized(split: Split, overrides: Mapping[str, Any]) -> Split:
    return split.resized(overrides["data.image.size"]) if "data.image.size" in overrides else split


@dataclass(frozen=True)
class ModelAndData:
    """A model and its data."""

    model: nn.Module
    train: Split
    validation: Split
    timed_shapes: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Those of `target.shapes`, by each input's place and without the batch."""

    def inputs(self, count: int) -> Any:
        """A batch of training examples, repeated if there are too few."""
        return self.train.sample(count)[0]

    def timed(self, batch_size: int) -> Any:
        """The batch that files are exported with, and timed on."""
        return self.train.timed(batch_size, self.timed_shapes)

    def resized(self, overrides: Mapping[str, Any]) -> "ModelAndData":
        return replace(self, train=sized(self.train, overrides), validation=sized(self.validation, overrides))

    def rank(self, method: str, structure: Structure, task: Task, count: int) -> dict[str, Ranking]:
        # A wide linear layer has more inputs than a sample of short sequences has positions.
        linear = (layer for layer in structure.layers.values() if layer.over_sequence)
        needed = max((layer.inputs // prod(layer.positions) for layer in linear), default=0)
        inputs, targets = self.train.sample(min(max(count, needed), 4 * count))
        if task.has_loss and self.train.labelled:
            return RANKINGS[method](self.model, structure, inputs, lambda outputs: task.loss(outputs, targets))
        with torch.no_grad():
            original = forward(self.model, inputs)
        return RANKINGS[method](self.model, structure, inputs, lambda outputs: task.divergence(outputs, original))


@dataclass(frozen=True)
class Baseline:
    """The untouched model's file, and what it does."""

    file: bytes
    form: ExportSpec
    score: float
    outputs: list[Tensor]
    """On the validation set."""
    pretrained: bool
    seconds_per_example: float
    """To score it, on one core."""


@dataclass(frozen=True)
class Workload:
    config: Config
    task: Task
    subject: ModelAndData
    source: Callable[..., nn.Module] | None
    baseline: Baseline
    int8: bytes
    """The untouched model in int8, to time int8 files against."""
    int8_speedup: float
    teacher: bytes | None
    """The fastest file that answers as the original does, and gives its feature maps too."""
    features: dict[str, str]
    optimizer: str
    """What `auto` stands for."""
    lr_scale: float
    """What the usual learning rates are multiplied by."""
    frozen_norms: bool
    rankings: dict[str, dict[str, Ranking]]
    """The subject's, by pruning method."""
    sample_size: int
    estimate_size: int
    preprocessing: dict[str, Any]
    classes: tuple[int | str, ...]
    tokenizer: bytes
    hardware: str
    """What every latency must be measured on."""
    memory: int
    """The bound on data in memory, and on the teacher's."""
    disk_cache: DiskCache | None
    trial_bytes: int
    """About the memory that a trial takes."""

    def manifest(self, overrides: Mapping[str, Any]) -> Manifest:
        """That of the subject, or a variant of it, before any surgery."""
        config = self.config.fixed(overrides)
        size = config.data.image.size
        return Manifest(
            source=config.model.source if config.model and self.source else None,
            args=config.model.args if config.model and self.source else {},
            scheme=scheme_of(config),
            inputs=describe_inputs(self.subject.resized(overrides).timed(config.target.batch_size)),
            **vars(self.baseline.form),
            preprocessing=self.preprocessing | ({"size": [size, size]} if size else {}),
            classes=self.classes,
        )

    def artifact(self, file: bytes, weights: bytes, policy: Policy, manifest: Manifest) -> Artifact:
        extras = {"tokenizer.json": self.tokenizer, "model.tflite": tflite_of(file, self.config.target)}
        present = {name: ModelFile(content) for name, content in extras.items() if content}
        return Artifact(ModelFile(file), ModelFile(weights), policy, manifest, present)

    def variant(self, overrides: Mapping[str, Any]) -> ModelAndData:
        """The subject, with searched model arguments and a searched image size."""
        config, subject = self.config.fixed(overrides), self.subject.resized(overrides)
        if self.source and config.model and any(key.startswith("model.args.") for key in overrides):
            torch.manual_seed(config.seed)
            model = self.source(**deepcopy(config.model.args)).eval()
            if self.baseline.pretrained:
                model.load_state_dict(subject.model.state_dict())
            subject = replace(subject, model=model)
        return subject
