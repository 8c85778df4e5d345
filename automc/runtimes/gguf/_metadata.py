"""The settings and the vocabulary that a GGUF file holds, from a checkpoint's config and tokenizer."""

import json
from pathlib import PurePath
from typing import Any

from automc.core import DecoderLayout, InputError
from automc.models.language import ARCHITECTURES, FEED_FORWARD, LanguageTokenizer
from automc.runtimes.gguf._file import GgufFormat, Metadata, open_writer, scratch_file
from automc.runtimes.gguf._session import LlamaSession

# llama.cpp splits text by built-in rules, which a file names. Each goes with a mark of the tokenizers that need it.
_SPLITTING_RULES = {
    "smollm": '"individual_digits": true',
    "tekken": "p{Lu}",
    "llama-bpe": "p{N}{1,3}",
    "qwen2": '"Split"',
    "gpt-2": "ByteLevel",
    "deepseek-llm": "ByteLevel",
    "deepseek-coder": "ByteLevel",
    "deepseek-v3": "ByteLevel",
    "gpt-4o": "ByteLevel",
}
_MIXED_TEXT = (
    "The quick brown fox wasn't there; it's 12345.67 km away, and they'll be back in 2031!\n\n"
    "def add(first, second):\n    return {'sum': first+second}  # 100% \t(tested)\n   42 CamelCase snake_case\n"
    "Größe, naïve café; Привет, мир. 你好，世界。こんにちは 🙂 https://example.org/a?b=1&c=2 ... done\n"
)
# GGUF's kinds of token.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)


def gguf_format(name: str, config: Any, layout: DecoderLayout, tokenizer: LanguageTokenizer | None) -> GgufFormat:
    """A model's GGUF metadata and layout. Without a tokenizer, it serves only for reading."""
    architecture, rotary = ARCHITECTURES[config.model_type], config.rope_parameters
    metadata: Metadata = {
        "name": PurePath(name).name,
        "context_length": config.max_position_embeddings,
        "embedding_length": layout.width,
        "feed_forward_length": next(rows for key, (rows, _) in layout.matrices.items() if FEED_FORWARD[0] in key),
        "head_count": layout.heads,
        "head_count_kv": layout.key_heads,
        "key_length": layout.head_size,
        "value_length": layout.head_size,
        "rope_dimension_count": layout.head_size,
        "rope_freq_base": rotary["rope_theta"],
        "layer_norm_rms_eps": layout.norm_epsilon,
    }
    factors: tuple[float, ...] = ()
    if rotary["rope_type"] == "llama3":
        plain = (rotary["rope_theta"] ** (-at / layout.head_size) for at in range(0, layout.head_size, 2))
        factors = tuple(usual / own for usual, own in zip(plain, layout.frequencies, strict=True))
    elif rotary["rope_type"] != "default":
        import gguf

        metadata["rope_scaling_type"] = gguf.RopeScalingType(rotary["rope_type"])
        metadata["rope_scaling_factor"] = rotary["factor"]
        if original := rotary.get("original_max_position_embeddings"):
            metadata["rope_scaling_orig_ctx_len"] = original
    if tokenizer:
        # Qwen's tokenizer names no BOS, and llama.cpp would take an ordinary token for it.
        if isinstance(config.bos_token_id, int) and 0 <= config.bos_token_id < layout.vocabulary:
            metadata["bos_token_id"] = config.bos_token_id
        metadata = _with_vocabulary(architecture, metadata, layout.vocabulary, tokenizer)
    return GgufFormat(architecture, layout, metadata, factors)


def _with_vocabulary(architecture: str, metadata: Metadata, size: int, tokenizer: LanguageTokenizer) -> Metadata:
    """The metadata, with the first tokenizer settings under which llama.cpp gives the tokenizer's own ids."""
    description = tokenizer.description()
    model = description["model"]
    if model["type"] != "BPE":
        raise InputError(f"model.source: its tokenizer is a {model['type']}, and only BPE is supported")
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    metadata = metadata | _tokens(description, size, tokenizer)
    variants: list[Metadata]
    if model.get("byte_fallback"):
        # llama.cpp joins the pieces whose result has the best score, where BPE goes by the order of its merges.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(token, len(merges))) for token in metadata["token_list"]]
        metadata |= {"tokenizer_model": "llama", "token_scores": scores}
        variants = [{"add_space_prefix": each} for each in (True, False)]
    else:
        metadata |= {"tokenizer_model": "gpt2", "token_merges": [" ".join(each) for each in merges]}
        splitting = json.dumps(description["pre_tokenizer"])
        rules = sorted(_SPLITTING_RULES, key=lambda rule: _SPLITTING_RULES[rule] not in splitting)
        variants = [{"tokenizer_pre": rule} for rule in rules]
    wanted = [*tokenizer.opening, *tokenizer.encode(_MIXED_TEXT)]
    for variant in variants:
        if _tokenized(architecture, metadata | variant) == wanted:
            return metadata | variant
    raise InputError("model.source: llama.cpp has no rule that splits text as this model's tokenizer does")


def _tokens(description: dict[str, Any], size: int, tokenizer: LanguageTokenizer) -> Metadata:
    model = description["model"]
    known = {index: (text, _NORMAL) for text, index in model["vocab"].items()}
    for added in description["added_tokens"]:
        known[added["id"]] = added["content"], _CONTROL if added["special"] else _USER_DEFINED
    if max(known) >= size:
        raise InputError(f"model.source: its tokenizer has {max(known) + 1} tokens, but its embedding table {size}")
    if model.get("byte_fallback"):
        for text in (f"<0x{byte:02X}>" for byte in range(256)):
            if text not in model["vocab"]:
                raise InputError(f"model.source: its tokenizer lacks the byte {text}, which llama.cpp needs")
            known[model["vocab"][text]] = text, _BYTE
        if (unknown := tokenizer.special_ids["unk"]) is not None:
            known[unknown] = known[unknown][0], _UNKNOWN
    texts, kinds = zip(*(known.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(size)), strict=True)
    metadata: Metadata = {"token_list": list(texts), "token_types": list(kinds)}
    metadata |= {f"{role}_token_id": index for role, index in tokenizer.special_ids.items() if index is not None}
    metadata["add_bos_token"] = bool(tokenizer.opening)
    if tokenizer.chat_template:
        metadata["chat_template"] = tokenizer.chat_template
    return metadata


def _tokenized(architecture: str, metadata: Metadata) -> list[int]:
    file = scratch_file()
    writer = open_writer(file, architecture, metadata, blocks=1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return LlamaSession(file, 1, context=0).tokenize(_MIXED_TEXT)
