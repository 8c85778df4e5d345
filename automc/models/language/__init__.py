"""Language models of the Llama family, run one block at a time."""

from automc.models.language._checkpoint import (
    ARCHITECTURES,
    LanguageCheckpoint,
    is_causal_model,
    layout_of,
    stored_config,
    with_weights,
)
from automc.models.language._decoder import ATTENTION, FEED_FORWARD, Decoder, Weights, converted, in_block, run_block
from automc.models.language._sampling import sample_text
from automc.models.language._tokenizer import LanguageTokenizer

__all__ = [
    "ARCHITECTURES",
    "ATTENTION",
    "FEED_FORWARD",
    "Decoder",
    "LanguageCheckpoint",
    "LanguageTokenizer",
    "Weights",
    "converted",
    "in_block",
    "is_causal_model",
    "layout_of",
    "run_block",
    "sample_text",
    "stored_config",
    "with_weights",
]
