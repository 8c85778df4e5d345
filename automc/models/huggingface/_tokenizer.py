"""A text model's tokenizer: that of an `hf:` checkpoint, or the one that `data.tokenizer` names."""

import json
from collections.abc import Iterator, Sequence
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from automc.core import InputError, Tokens, first_line
from automc.models.huggingface._checkpoint_files import find_file
from automc.models.huggingface._head import hub_args, transformers
from automc.models.huggingface._sentence import SentencePipeline
from automc.models.huggingface._text import pipeline_of

_LONGEST_BY_DEFAULT = 512
_COMMON_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_USUAL_PADDING = ("[PAD]", "<pad>")
# The values of transformers' question-answering pipeline, and of BERT's own code.
_WINDOW, _OVERLAP, _LONGEST_QUESTION = 384, 128, 64
_SHORTEST_WINDOW = 16
# The tokenizer's own objects take many times the room of the arrays.
_TEXTS_AT_ONCE = 2048


class Tokenizer:
    """Turns texts into a model's inputs, truncated and padded on the right."""

    def __init__(self, key: str, name: str, args: dict[str, Any], model: nn.Module, max_length: int | None) -> None:
        """`key` is the config's key that gave the `name`."""
        self._name, self._args, self._chosen_length = name, args, max_length
        self._loaded, self._pipeline = _load(key, name, args), pipeline_of(model) or SentencePipeline()
        self._backend = self._loaded.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._names = {texts: self._input_names(model, texts) for texts in (1, 2)}
        self._limit = min(self._loaded.model_max_length, _positions(model) or self._loaded.model_max_length)
        if max_length and max_length > self._limit:
            raise InputError(f"data.max_length is {max_length}, but the model takes at most {self._limit} tokens")
        self.max_length = max_length or min(self._limit, self._pipeline.max_length or _LONGEST_BY_DEFAULT)

    def __call__(self, *columns: list[str]) -> dict[str, np.ndarray]:
        self._backend.enable_truncation(self.max_length)
        prepared = [list(map(self._pipeline.prepare, column)) for column in columns]
        return self._inputs([self._fields(each) for each in self._encode(prepared)], len(columns))

    def with_offsets(self, texts: list[str]) -> Tokens:
        self._backend.enable_truncation(self.max_length)
        return self._tokens(enumerate(self._encode([texts])), texts=1)

    def in_windows(self, questions: list[str], contexts: list[str]) -> Tokens:
        length = self._chosen_length or min(self.max_length, _WINDOW)
        if length < _SHORTEST_WINDOW:
            raise InputError(f"data.max_length: a question and its context need at least {_SHORTEST_WINDOW} tokens")
        self._backend.enable_truncation(min(_LONGEST_QUESTION, length // 3))
        ends = [max(end for _, end in each.offsets) for each in self._encode([questions])]
        questions = [question[:end].strip() for question, end in zip(questions, ends, strict=True)]
        self._backend.enable_truncation(length, stride=min(_OVERLAP, length // 3), strategy="only_second")
        encoded = enumerate(self._encode([questions, contexts]))
        return self._tokens(((row, window) for row, each in encoded for window in (each, *each.overflowing)), texts=2)

    def file(self) -> bytes:
        """tokenizer.json, set to pad and to truncate."""
        backend, loaded = self._plain_backend(), self._loaded
        backend.enable_truncation(self.max_length)
        backend.enable_padding(
            pad_id=loaded.pad_token_id, pad_type_id=loaded.pad_token_type_id, pad_token=loaded.pad_token
        )
        return backend.to_str().encode()

    def original_files(self) -> dict[str, bytes]:
        """The tokenizer's original files, which older libraries read too, and the two that transformers.js needs."""
        files: dict[str, bytes] = {}
        # Loading the tokenizer has fetched all its files, so none but the first is asked of the hub.
        if not Path(self._name).is_file() and (first := find_file(self._name, "tokenizer_config.json", self._args)):
            paths = (first.with_name(name) for name in (*_COMMON_FILES, *self._loaded.vocab_files_names.values()))
            files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if "tokenizer.json" not in files:
            files["tokenizer.json"] = self._plain_backend().to_str().encode()
        if "tokenizer_config.json" not in files:
            settings = {
                "tokenizer_class": type(self._loaded).__name__,
                "pad_token": self._loaded.pad_token,
                "model_max_length": self._limit,
            }
            files["tokenizer_config.json"] = json.dumps(settings).encode()
        return files | {"tokenizer_config.json": _for_transformers_4(files["tokenizer_config.json"])}

    def _input_names(self, model: nn.Module, texts: int) -> list[str]:
        """The model's inputs for examples of one text or of two.

        They depend on no data, so every split has the same.
        """
        parameters = signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not takes_any and not {"input_ids", "attention_mask"} <= parameters.keys():
            raise InputError(
                "A model of texts is called with the arguments input_ids and attention_mask, but the `forward` of "
                f"{type(model).__name__} takes {', '.join(parameters)}"
            )
        # Any other word might be missing from the vocabulary.
        types_differ = any(self._backend.encode(*[self._loaded.pad_token] * texts).type_ids)
        # A tokenizer.json alone does not say which inputs it gives.
        is_given = "token_type_ids" in self._loaded.model_input_names or (types_differ and Path(self._name).is_file())
        if types := parameters.get("token_type_ids"):
            has_types = is_given or types.default is types.empty
        else:
            # A wrapper that names no argument passes them all on.
            has_types = is_given and types_differ and "input_ids" not in parameters
        return ["input_ids", "token_type_ids", "attention_mask"] if has_types else ["input_ids", "attention_mask"]

    def _plain_backend(self) -> Any:
        backend = type(self._backend).from_str(self._backend.to_str())
        backend.no_truncation()
        return backend

    def _encode(self, columns: Sequence[list[str]]) -> Iterator[Any]:
        texts = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        return chain.from_iterable(self._backend.encode_batch(texts[at : at + _TEXTS_AT_ONCE]) for at in starts)

    def _fields(self, encoding: Any) -> np.ndarray:
        return np.array([encoding.ids, encoding.type_ids, encoding.attention_mask], np.int32)

    def _inputs(self, fields: list[np.ndarray], texts: int) -> dict[str, np.ndarray]:
        places = {"input_ids": 0, "token_type_ids": 1, "attention_mask": 2}
        fills = (self._loaded.pad_token_id, self._loaded.pad_token_type_id, 0)
        names = self._names[texts]
        return {name: _padded([each[places[name]] for each in fields], fills[places[name]], np.int64) for name in names}

    def _tokens(self, encodings: Iterator[tuple[int, Any]], texts: int) -> Tokens:
        """Tokenizes examples. The offsets are those in the last of an example's `texts`."""
        rows, fields, offsets = [], [], []
        for row, encoding in encodings:
            rows.append(row)
            fields.append(self._fields(encoding))
            inside = np.array([each == texts - 1 for each in encoding.sequence_ids], bool)
            offsets.append(np.where(inside[:, None], np.array(encoding.offsets, np.int32).reshape(-1, 2), -1))
        return Tokens(self._inputs(fields, texts), _padded(offsets, -1, np.int32), np.array(rows))


def _padded(rows: list[np.ndarray], fill: int, dtype: type) -> np.ndarray:
    padded: np.ndarray = np.full((len(rows), max(map(len, rows)), *rows[0].shape[1:]), fill, dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _for_transformers_4(config: bytes) -> bytes:
    """Optimum needs transformers 4, which fails on two things that 5 writes. Both read the older spellings."""
    stated = json.loads(config)
    settings = dict(stated)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return config if settings == stated else json.dumps(settings, indent=2).encode()


def _load(key: str, name: str, args: dict[str, Any]) -> Any:
    try:
        if Path(name).is_file():
            loaded = transformers().PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            loaded = transformers().AutoTokenizer.from_pretrained(name, **hub_args(args))
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise InputError(f"{key}: {name} has no tokenizer that can be read: {first_line(error)}") from None
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError(f"{key}: the {type(loaded).__name__} of {name} has no tokenizer.json form")
    # transformers builds one of special tokens alone for a folder that has no tokenizer's files.
    if len(loaded) <= len(loaded.all_special_ids):
        raise InputError(f"{key}: {name} has no tokenizer. Name one in data.tokenizer")
    if loaded.pad_token is None:
        known = [token for token in _USUAL_PADDING if loaded.backend_tokenizer.token_to_id(token) is not None]
        if not known:
            raise InputError(f"{key}: the tokenizer of {name} has no token to pad with")
        loaded.pad_token = known[0]
    return loaded


def _positions(model: nn.Module) -> int | None:
    """The most tokens that the model's table of positions serves."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    for name, module in model.named_modules():
        # RoBERTa and MPNet count positions from the one after their padding's.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return positions - module.padding_idx - 1
    return positions
