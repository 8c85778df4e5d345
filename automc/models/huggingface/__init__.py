"""Models from Hugging Face's transformers, by name or from a folder."""

from automc.models.huggingface._loading import HEADS, HuggingFaceAdapter
from automc.models.huggingface._serving import serving_files
from automc.models.huggingface._text import SentenceEncoderAdapter, TextAdapter, pipeline_of
from automc.models.huggingface._tokenizer import Tokenizer

__all__ = [
    "HEADS",
    "HuggingFaceAdapter",
    "SentenceEncoderAdapter",
    "TextAdapter",
    "Tokenizer",
    "pipeline_of",
    "serving_files",
]
