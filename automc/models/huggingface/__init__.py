"""Models from Hugging Face's transformers, by name or from a folder."""

from automc.models.huggingface._loading import HEADS, HuggingFaceAdapter
from automc.models.huggingface._tokenizer import Tokenizer

__all__ = ["HEADS", "HuggingFaceAdapter", "Tokenizer"]
