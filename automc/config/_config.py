"""The whole config, and the checks that span its sections."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator

from automc.config._code import is_reference
from automc.config._data import DataConfig
from automc.config._document import Document, assign
from automc.config._fields import Section, Text, Whole
from automc.config._goal import GoalConfig
from automc.config._hyperparameters import default_of, extremes_of, find_dimensions
from automc.config._model import ModelConfig
from automc.config._problems import validated
from automc.config._sections import ClusterConfig, MethodsConfig, SearchConfig, SpaceConfig, TrackingConfig
from automc.config._target import TargetConfig
from automc.config._train import PretrainConfig, TrainConfig
from automc.config._yaml import plain
from automc.core import TASKS, Choice, InputError, Range, has_model_args


def _known_task(task: str) -> str:
    if task not in TASKS and not is_reference(task):
        raise ValueError(f"expected {', '.join(TASKS)} or file.py:MyTask, got {task!r}")
    return task


def _metrics() -> list[str]:
    return list(dict.fromkeys(metric for entry in TASKS.values() for metric in entry.metrics))


def _known_metric(metric: str) -> str:
    if metric not in _metrics():
        raise ValueError(f"expected one of {', '.join(_metrics())}, got {metric!r}")
    return metric


def _list_tasks(schema: dict[str, Any]) -> None:
    schema["anyOf"] = [{"enum": list(TASKS)}, {"pattern": ":"}]


def _list_metrics(schema: dict[str, Any]) -> None:
    schema["enum"] = _metrics()


class Config(Section):
    """An automc search."""

    # The field of a searched hyperparameter holds its default, so that every field has a plain type.
    _searched: tuple[Choice | Range, ...] = PrivateAttr(default=())

    name: Text = "search"
    """Names the run. For a file, the default is the file's name."""
    output: Path = Field(default_factory=lambda fields: Path.cwd() / "runs" / fields.get("name", ""))
    """The run folder: `runs/NAME`."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    """Of the split, the training and the controller."""
    task: Annotated[str, AfterValidator(_known_task), Field(json_schema_extra=_list_tasks)] = "classification"
    """One of the [tasks](tasks.md), or code for an `automc.Task`. A library's model may bring its own default."""
    metric: Annotated[str, AfterValidator(_known_metric), Field(json_schema_extra=_list_metrics)] | None = None
    """One of the task's metrics. By default, its first."""
    model: ModelConfig | None = None
    data: DataConfig = DataConfig()
    goal: GoalConfig = Field(default_factory=GoalConfig)
    target: TargetConfig = TargetConfig()
    space: SpaceConfig | None = SpaceConfig()
    """`none` searches no compression."""
    methods: MethodsConfig = MethodsConfig()
    search: SearchConfig = SearchConfig()
    train: TrainConfig = TrainConfig()
    pretrain: PretrainConfig | None = None
    cluster: ClusterConfig = ClusterConfig()
    tracking: TrackingConfig = TrackingConfig()

    @field_validator("name")
    @classmethod
    def _can_name_a_folder(cls, name: str) -> str:
        if name in (".", "..") or set(name) & set("/\\\0"):
            raise ValueError(f"{name!r} cannot name a folder; `output` chooses where the run goes")
        return name

    @field_validator("space", mode="before", json_schema_input_type=SpaceConfig | Literal["none"])
    @classmethod
    def _parse_none(cls, space: object) -> object:
        # An empty `space:` could mean either the default or nothing.
        if space is None:
            raise ValueError("is empty; write `none` to search no compression, or leave it out for the default")
        return None if space == "none" else space

    @classmethod
    def from_document(cls, document: Document) -> Self:
        document = plain(document)
        searched = tuple(find_dimensions(document))
        for dimension in searched:
            assign(document, dimension.name, default_of(dimension))
        config = validated(cls, document)
        for dimension in searched:
            for value in extremes_of(dimension):
                config.fixed({dimension.name: value})
        config._searched = searched
        config._check_across_sections()
        return config

    def _check_across_sections(self) -> None:
        if self.metric not in (None, "neighbours") and self.data.unlabelled:
            raise InputError("metric: with data.label=none the score is agreement with the original; leave it out")
        # Where the task is left out, the model may still imply another.
        if "task" in self.model_fields_set and self.task in TASKS:
            TASKS[self.task].choose_metric(self.metric)
        if self.model and self.model.decode and self.task != "detection":
            raise InputError("model.decode: is for `task: detection`")
        if self.pretrain and self.model and self.model.weights:
            raise InputError("pretrain: is for a model without weights; leave out this or model.weights")
        if self.pretrain and self.searches_model_args:
            raise InputError("pretrain: trains one model, so model.args cannot be searched beside it")

    @property
    def always_distils(self) -> bool:
        return self.methods.distill and not self.searched("methods.distill")

    @property
    def searches_model_args(self) -> bool:
        return has_model_args(each.name for each in self._searched)

    def hyperparameters(self) -> tuple[Choice | Range, ...]:
        """The ranges and choices, named by dotted key."""
        return self._searched

    def searched(self, key: str) -> Choice | Range | None:
        """The range or choice at a dotted key, or None where the key has one value."""
        return next((each for each in self._searched if each.name == key), None)

    def fixed(self, overrides: Mapping[str, Any]) -> Self:
        """A config that searches nothing: these hyperparameters are set, and the others take their defaults."""
        sections: Document = {}
        for key, value in overrides.items():
            name = key.partition(".")[0]
            if name not in sections:
                sections[name] = getattr(self, name).model_dump(exclude_unset=True)
            assign(sections, key, plain(value))
        config = self.model_copy(
            update={name: validated(type(getattr(self, name)), values, f"{name}.") for name, values in sections.items()}
        )
        config._searched = ()
        return config
