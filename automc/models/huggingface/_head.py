"""The base adapters of Hugging Face models with a task head."""

from typing import Any, ClassVar

from torch import nn

from automc.models._adapter import ModelAdapter, import_extra

HEAD_ATTRIBUTE = "_automc_head"
_HUB_KEYS = ("revision", "subfolder", "cache_dir", "local_files_only")


class HeadAdapter(ModelAdapter):
    """An `hf:` model with one kind of head. A model that the user's own code built is a plain module instead."""

    name: ClassVar[str]
    """Its value of `model.args.head`, which manifests store."""
    auto_class: ClassVar[str]
    """The class of transformers that builds it."""
    architectures: ClassVar[tuple[str, ...]]
    """How the `architectures` of the checkpoints that were saved with this head end."""
    tasks: ClassVar[tuple[str, ...]]
    """The tasks that it serves."""

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return vars(model).get(HEAD_ATTRIBUTE) == cls.name

    @classmethod
    def set_up(cls, model: Any, name: str, args: dict[str, Any]) -> None:
        """Gives a model that was just built whatever else its checkpoint states."""


class ClassifierAdapter(HeadAdapter):
    """A head that gives one row of logits for each example."""

    tasks: ClassVar[tuple[str, ...]] = ("classification", "multilabel", "regression")

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        problems = {"regression": "regression", "multi_label_classification": "multilabel"}
        self.task = problems.get(getattr(model.config, "problem_type", None) or "")
        self.class_names = label_names(model.config)


def label_names(config: Any) -> tuple[str, ...] | None:
    """The names of a head's outputs, unless they are the library's placeholders."""
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    return None if all(name.startswith("LABEL_") for name in names) else names


def transformers() -> Any:
    library = import_extra("transformers", "hf", "an hf: model")
    library.logging.disable_progress_bar()
    return library


def hub_args(args: dict[str, Any]) -> dict[str, Any]:
    """The entries of `model.args` that say which files to load."""
    return {key: args[key] for key in _HUB_KEYS if key in args}
