"""What every trial needs, as one value that is sent to each worker once."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from automc.config import Config, height_and_width
from automc.core import (
    Artifact,
    ExportSpec,
    Feature,
    Fidelity,
    Manifest,
    Metrics,
    ModelFile,
    Normalisation,
    Policy,
    Scheme,
    Structure,
    has_model_args,
)
from automc.data import DiskCache, Split, TokenSplit
from automc.engine._signature import describe_inputs
from automc.models import adapter_of
from automc.policies import RANKINGS, Ranker, Ranking
from automc.runtimes import Batches, runtime_of, with_output_names
from automc.tasks import Task

SERVING_FOLDER = "hf"
"""In a text model's folder, the one that Hugging Face's libraries load."""

# The larger the model, the fewer examples a refit and an estimate take.
_SAMPLE_AT_ONE_MAC, _FEWEST_IN_A_SAMPLE, _MOST_IN_A_SAMPLE = 1.2e6, 32, 1024
# A large model is refitted on few examples while many policies are tried, and on more once one is chosen.
_SMALL_SAMPLE, _LONG_SAMPLE, _TOKENS_IN_A_LONG_SAMPLE = 100, 160, 6144
# A text encoder's layer of so many inputs is ranked and refitted well only on tens of thousands of tokens. One float
# pass over them, on one core, may take a share of the search's time.
_WIDE_LAYER, _WIDE_PASS_SHARE, _FEWEST_WIDE_TOKENS, _MOST_WIDE_TOKENS = 2048, 0.035, 4096, 24_576
_ESTIMATE_MACS, _FEWEST_FOR_AN_ESTIMATE = 2.5e10, 256


def scheme_of(config: Config) -> Scheme:
    return Scheme(config.methods.quantize, config.methods.granularity, config.methods.sparsity)


def sized(split: Split, overrides: Mapping[str, Any]) -> Split:
    return split.resized(overrides["data.image.size"]) if "data.image.size" in overrides else split


@dataclass(frozen=True)
class ModelAndData:
    """A model, and the data that it is trained and validated on."""

    model: nn.Module
    train: Split
    validation: Split
    timed_shapes: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Those of `target.shapes`, by each input's place and without the batch."""
    normalisation: Normalisation = field(default_factory=Normalisation)
    """How the model differs from the user's own class."""
    timed_lengths: tuple[int, ...] = ()
    """For texts without `target.shapes`, the lengths that stand for the validation set's."""

    def inputs(self, count: int) -> Any:
        """A batch of training examples, repeated if there are too few."""
        return self.train.sample(count)[0]

    def timed(self, batch_size: int) -> Any:
        """The batch that files are exported with, and timed on."""
        return self.train.timed(batch_size, self.timed_shapes)

    def timed_for_report(self, batch_size: int) -> Any:
        """What a reported latency is measured on. Trials in a search are compared on `timed` alone, to save time."""
        if not isinstance(self.train, TokenSplit) or len(set(self.timed_lengths)) < 2:
            return self.timed(batch_size)
        return Batches(tuple(replace(self.train, length=each).timed(batch_size, {}) for each in self.timed_lengths))

    def resized(self, overrides: Mapping[str, Any]) -> "ModelAndData":
        return replace(self, train=sized(self.train, overrides), validation=sized(self.validation, overrides))

    def rank(
        self,
        method: str,
        structure: Structure,
        task: Task,
        count: int,
        out_of_time: Callable[[], bool] = lambda: False,
        known: Mapping[str, Ranking] | None = None,
    ) -> dict[str, Ranking]:
        """Each group's channels in order of importance, judged on about `count` examples, unless it is `known`."""
        others = [name for name in structure.groups if name not in (known or {})]
        found = self.ranker(method, structure, task, count)(others, out_of_time) if others else {}
        return {**(known or {}), **found}

    def ranker(self, method: str, structure: Structure, task: Task, count: int) -> Ranker:
        # A wide linear layer has more inputs than a sample of short sequences has positions.
        linear = (layer for layer in structure.layers.values() if layer.over_sequence)
        needed = max((layer.inputs // prod(layer.positions) for layer in linear), default=0)
        inputs, targets = self.train.sample(min(max(count, needed), 4 * count))
        has_loss = task.has_loss and self.train.labelled
        return Ranker(RANKINGS[method], self.model, structure, task, inputs, targets if has_loss else None)


@dataclass(frozen=True)
class Baseline:
    """The untouched model's file, and what was measured of it."""

    file: ModelFile
    spec: ExportSpec
    metrics: Metrics
    outputs: list[Tensor]
    """On the validation set."""
    pretrained: bool
    hardware: str
    """What every latency must be measured on."""
    seconds_per_example: float
    """To score it, on one core."""
    export_seconds: float


@dataclass(frozen=True)
class Int8Reference:
    """The untouched model in int8, which the int8 part of a trial's file is timed against."""

    file: ModelFile
    speedup: float


@dataclass(frozen=True)
class InputFormat:
    """What a deployer must know, or have, in order to feed the model and to read its answers."""

    preprocessing: dict[str, Any]
    classes: tuple[int | str, ...]
    files: dict[str, ModelFile]
    """By name, such as a tokenizer."""


@dataclass(frozen=True)
class TrainingSetup:
    """What was decided once for all fine-tunes."""

    teacher: ModelFile | None
    """The fastest file that answers as the original does, and gives its feature maps too."""
    features: dict[str, Feature]
    optimizer: str
    """What `auto` stands for."""
    lr_scale: float
    """What the usual learning rates are multiplied by."""
    batch_size: int
    """The config's, unless that is its default and another suits the model better."""
    frozen_norms: bool
    memory: int
    """The bound on the teacher's remembered answers."""
    is_text_encoder: bool = False
    """Whether it is a pretrained transformer of texts, which is distilled in a way of its own."""
    is_table_mlp: bool = False
    """Whether it is an MLP of a table's rows that is being compressed."""
    norms_fit_augmented_data: bool = False
    """Whether frozen norms hold the statistics of this very data, as augmented, so that they could train too."""


@dataclass(frozen=True)
class Workload:
    """The model, its data and its baseline, with what preparing has found out about them."""

    config: Config
    task: Task
    original: ModelAndData
    source: Callable[..., nn.Module] | None
    structure: Structure
    baseline: Baseline
    input_format: InputFormat
    disk_cache: DiskCache | None
    int8: Int8Reference | None = None
    rankings: dict[str, dict[str, Ranking]] = field(default_factory=dict)
    """The original's, by pruning method."""
    training: TrainingSetup | None = None

    @property
    def trains_alone(self) -> bool:
        """Whether a fine-tune must run on one worker."""
        return self.task.own_training is not None

    @property
    def sample_size(self) -> int:
        """The examples that a probe, a ranking or a quick refit takes."""
        affordable = int(_SAMPLE_AT_ONE_MAC / max(self.baseline.metrics.macs, 1) ** 0.5)
        return min(max(affordable, _FEWEST_IN_A_SAMPLE), _MOST_IN_A_SAMPLE, len(self.original.train))

    @property
    def wide_sample_size(self) -> int:
        """The texts that a wide text encoder, such as BERT, is ranked on. For any other model, 0."""
        train, layers = self.original.train, self.structure.layers.values()
        if not isinstance(train, TokenSplit) or all(layer.inputs < _WIDE_LAYER for layer in layers):
            return 0
        affordable = train.length * _WIDE_PASS_SHARE * self.config.search.time / self.baseline.seconds_per_example
        # Coarse steps, so that the noise of timing seldom misses the cache.
        tokens = _FEWEST_WIDE_TOKENS * max(round(affordable / _FEWEST_WIDE_TOKENS), 1)
        return min(max(min(tokens, _MOST_WIDE_TOKENS) // train.length, self.sample_size), len(train))

    def refit_size(self, fidelity: Fidelity) -> int:
        """The examples that a trial's refit takes."""
        train = self.original.train
        if wide := self.wide_sample_size:
            return wide if fidelity == "long" or self.config.train.epochs == 0 else max(wide // 3, self.sample_size)
        if fidelity != "long" or self.sample_size >= _SMALL_SAMPLE:
            return self.sample_size
        wanted = _TOKENS_IN_A_LONG_SAMPLE // train.length if isinstance(train, TokenSplit) else _LONG_SAMPLE
        return min(max(wanted, self.sample_size), len(train))

    @property
    def estimate_size(self) -> int:
        """The validation examples that a score is estimated on."""
        return max(_FEWEST_FOR_AN_ESTIMATE, int(_ESTIMATE_MACS / max(self.baseline.metrics.macs, 1)))

    def manifest(self, overrides: Mapping[str, Any], **compressed: Any) -> Manifest:
        """The manifest of the original, or of a variant. `compressed` are the fields that compression has set."""
        config = self.config.fixed(overrides)
        size, preprocessing = config.data.image.size, self.input_format.preprocessing
        manifest = Manifest(
            source=config.model.source if config.model and self.source else None,
            args=config.model.args if config.model and self.source else {},
            scheme=scheme_of(config),
            inputs=describe_inputs(self.original.resized(overrides).timed(config.target.batch_size)),
            **vars(self.baseline.spec),
            preprocessing=preprocessing | ({"size": list(height_and_width(size))} if size else {}),
            classes=self.input_format.classes,
            normalisation=self.original.normalisation,
        )
        return replace(manifest, **compressed)

    def artifact(self, file: ModelFile, weights: ModelFile, policy: Policy, manifest: Manifest) -> Artifact:
        extras = self.input_format.files | runtime_of(self.config.target).extra_files(file)
        if f"{SERVING_FOLDER}/config.json" in extras:
            names = adapter_of(self.original.model).served_output_names()
            extras[f"{SERVING_FOLDER}/onnx/model.onnx"] = with_output_names(file, names)
        return Artifact(file, weights, policy, manifest, extras)

    def variant(self, overrides: Mapping[str, Any]) -> ModelAndData:
        """The original, with searched model arguments and a searched image size."""
        config, variant = self.config.fixed(overrides), self.original.resized(overrides)
        if self.source and config.model and has_model_args(overrides):
            torch.manual_seed(config.seed)
            model = self.source(**deepcopy(config.model.args)).eval()
            if self.baseline.pretrained:
                model.load_state_dict(variant.model.state_dict())
            variant = replace(variant, model=model)
        return variant
