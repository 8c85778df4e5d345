"""The heads of text models."""

from automc.models.huggingface._head import ClassifierAdapter, HeadAdapter


class TextClassifierAdapter(ClassifierAdapter):
    """Classifies a text, or a pair of texts."""

    name = "text_classification"
    auto_class = "AutoModelForSequenceClassification"
    architectures = ("ForSequenceClassification",)


TEXT_HEADS: tuple[type[HeadAdapter], ...] = (TextClassifierAdapter,)
"""The classifier comes first."""
