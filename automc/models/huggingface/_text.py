"""The heads of text models. Their files name the outputs as transformers does, which its kin rely on."""

from typing import Any, ClassVar

from torch import Tensor, nn

from automc.core import InputError
from automc.models._adapter import call
from automc.models.huggingface._head import ClassifierAdapter, HeadAdapter
from automc.models.huggingface._sentence import SentencePipeline, read_pipeline

_PIPELINE_ATTRIBUTE = "_automc_sentence_pipeline"


class TextAdapter(HeadAdapter):
    """A head on a text encoder."""

    outputs: ClassVar[tuple[str, ...]] = ("logits",)
    for_each_token: ClassVar[bool] = True
    """Whether the outputs have an axis of tokens."""

    def training_outputs(self, inputs: Any) -> list[Tensor]:
        return self.file_outputs(inputs)

    def file_outputs(self, inputs: Any) -> list[Tensor]:
        found = call(self.model, inputs)
        return [found[name] for name in self.outputs]

    def output_names(self, count: int) -> list[str]:
        return list(self.outputs)

    def served_output_names(self) -> list[str]:
        return list(self.outputs)

    def dynamic_axes(self, batch: Any) -> dict[str, dict[int, str]]:
        axes = super().dynamic_axes(batch)
        if axes and self.for_each_token:
            axes |= {name: {1: "sequence"} for name in self.outputs}
        return axes


class TextClassifierAdapter(TextAdapter, ClassifierAdapter):
    """Classifies or scores a text, or a pair of texts. With one output, it is a cross-encoder."""

    name = "text_classification"
    auto_class = "AutoModelForSequenceClassification"
    architectures = ("ForSequenceClassification",)
    tasks = (*ClassifierAdapter.tasks, "reranking")
    for_each_token = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if self.task is None and model.config.num_labels == 1:
            self.task = "reranking"

    def output_names(self, count: int) -> list[str]:
        """Any classifier's output name, which programs rely on. Only the file in `hf/` has transformers' name."""
        return ["output"]


class TokenClassifierAdapter(TextAdapter):
    """Tags each token."""

    name = "token_classification"
    auto_class = "AutoModelForTokenClassification"
    architectures = ("ForTokenClassification",)
    tasks = ("token_classification",)
    task = "token_classification"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.class_names = tuple(str(name) for _, name in sorted(model.config.id2label.items()))


class QuestionAnsweringAdapter(TextAdapter):
    """Finds where in a context an answer starts and ends."""

    name = "question_answering"
    auto_class = "AutoModelForQuestionAnswering"
    architectures = ("ForQuestionAnswering",)
    tasks = ("question_answering",)
    task = "question_answering"
    outputs = ("start_logits", "end_logits")


class SentenceEncoderAdapter(TextAdapter):
    """A bare encoder. Training compares its pooled vectors, and its file leaves the pooling to whoever serves it."""

    name = "sentence_embedding"
    auto_class = "AutoModel"
    architectures = ("Model",)
    tasks = ("embedding",)
    task = "embedding"
    outputs = ("last_hidden_state",)

    @classmethod
    def set_up(cls, model: Any, name: str, args: dict[str, Any]) -> None:
        if model.main_input_name != "input_ids":
            raise InputError(f"model.source: {name} is a {type(model).__name__}, which takes neither texts nor images")
        cls(model).pipeline = read_pipeline(name, args, args.get("prompt_name"))

    @property
    def pipeline(self) -> SentencePipeline | None:
        """The sentence-transformers pipeline that pools the tokens, if there is one.

        Without one, as for a task of the user's own, training too compares the tokens' vectors.
        """
        return pipeline_of(self.model)

    @pipeline.setter
    def pipeline(self, pipeline: SentencePipeline | None) -> None:
        setattr(self.model, _PIPELINE_ATTRIBUTE, pipeline)

    def training_outputs(self, inputs: Any) -> list[Tensor]:
        (tokens,) = self.file_outputs(inputs)
        return [self.pipeline.pool(tokens, inputs["attention_mask"]) if self.pipeline else tokens]


def pipeline_of(model: nn.Module) -> SentencePipeline | None:
    """A sentence encoder's pooling pipeline, or None for any other model."""
    return vars(model).get(_PIPELINE_ATTRIBUTE)


TEXT_HEADS: tuple[type[HeadAdapter], ...] = (
    TextClassifierAdapter,
    TokenClassifierAdapter,
    QuestionAnsweringAdapter,
    SentenceEncoderAdapter,
)
"""The classifier comes first."""
