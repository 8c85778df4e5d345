"""A language model's data: plain text, or records of texts or of chats, cut into windows of tokens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from automc.config import DataConfig
from automc.core import InputError
from automc.data.readers._files import files_matching, read_table
from automc.data.readers._table import opened_as_text

# Of larger data, an evenly spread part of this size is read. No search gets through more.
_MOST_BYTES = {"train": 8_000_000, "validation": 2_000_000, "test": 2_000_000}
_PIECE_CHARACTERS, _LONGEST_RECORD = 2**16, 10_000_000
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_HELD_OUT_SHARE = 0.1
_FEWEST_TOKENS = 16
_COLUMNS = "messages", "text"
_JSON_LINES, _TABLES, _PLAIN = (".jsonl", ".ndjson"), (".parquet", ".pq", ".csv", ".tsv"), (".txt", ".md", ".raw", "")


class ChatTokenizer(Protocol):
    """What reading needs of a language model's tokenizer."""

    opening: list[int]
    special_ids: dict[str, int | None]

    def encode(self, text: str) -> list[int]: ...

    def render_chat(self, messages: list[dict[str, Any]]) -> str: ...


@dataclass(frozen=True)
class Windows:
    """Each split's tokens, with a window in each row."""

    train: Tensor
    validation: Tensor
    test: Tensor | None
    digest: str
    """Of the texts, and not of their tokens: a chat template may hold today's date."""


def spread(windows: Tensor, count: int) -> Tensor:
    """At most `count` windows, evenly spaced."""
    count = min(max(count, 1), len(windows))
    return windows[torch.arange(count) * len(windows) // count]


def load_windows(config: DataConfig, tokenizer: ChatTokenizer, length: int) -> Windows:
    if not config.train:
        raise InputError("data.train: a language model needs text to be calibrated on")
    tokens, digest = {}, sha256(str(length).encode())
    for name, files in config.files().items():
        pieces = _sample(name, files, config)
        digest.update(json.dumps([name, *(record for record, _ in pieces)], default=repr).encode())
        joined = torch.cat([torch.tensor(_encode(*piece, tokenizer), dtype=torch.int64) for piece in pieces])
        # Cutting gives every window its opening.
        skipped = len(tokenizer.opening)
        tokens[name] = joined[skipped:] if joined[:skipped].tolist() == tokenizer.opening else joined
    if "validation" not in tokens:
        # From the end, since neighbouring windows share their subject.
        count = len(tokens["train"])
        held_out = max(int(_HELD_OUT_SHARE * count), min(length, count // 2))
        tokens["train"], tokens["validation"] = tokens["train"].tensor_split([count - held_out])
    cut = {name: _cut(each, tokenizer.opening, length, name) for name, each in tokens.items()}
    return Windows(cut["train"], cut["validation"], cut.get("test"), digest.hexdigest())


def _cut(tokens: Tensor, opening: list[int], length: int, split: str) -> Tensor:
    """Every window begins as a text does, which is how llama.cpp measures perplexity too."""
    if len(tokens) < _FEWEST_TOKENS:
        raise InputError(f"data: the {split} text has {len(tokens)} tokens, and needs at least {_FEWEST_TOKENS}")
    step = min(length - len(opening), len(tokens))
    windows = tokens[: len(tokens) // step * step].view(-1, step)
    return torch.cat([torch.tensor(opening, dtype=torch.int64).expand(len(windows), -1), windows], 1)


def _sample(split: str, pattern: object, config: DataConfig) -> list[tuple[Any, str | None]]:
    key = f"data.{split}"
    if not isinstance(pattern, str | Path) or Path(pattern).is_dir():
        raise InputError(f"{key}: a language model takes a file, or a pattern such as texts/*.txt")
    paths = files_matching(Path(pattern), key)
    share = _MOST_BYTES[split] / max(sum(path.stat().st_size for path in paths), 1)
    pieces = (piece for path in paths for piece in _pieces(path, key, config) if piece[0] not in (None, "", []))
    # A fixed stride would keep only one kind, of records that alternate.
    kept = [piece for at, piece in enumerate(pieces) if at * _GOLDEN_RATIO % 1 < share]
    if not kept:
        raise InputError(f"{key}: {pattern} holds no text")
    return kept


def _pieces(path: Path, key: str, config: DataConfig) -> Iterator[tuple[Any, str | None]]:
    """Each record with its place, or each stretch of running text with None."""
    suffix, columns = path.suffix.lower(), config.text[:1] or _COLUMNS
    if suffix in _JSON_LINES:
        yield from _json_records(path, columns)
    elif suffix in _TABLES:
        table = read_table(path, key, config.model_copy(update={"text": config.text or ("text",), "label": ("none",)}))
        cells = (cell for (chunk,) in table.chunks([_column(table.names, columns, path)]) for cell in chunk)
        yield from ((cell, f"{path}, row {row}") for row, cell in enumerate(cells, 1))
    elif suffix in _PLAIN:
        with opened_as_text(path) as file:
            while text := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
                if "\0" in text:
                    raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8")
                yield text.replace("\r\n", "\n").replace("\r", "\n"), None
    else:
        raise InputError(f"{key}: {path} is not supported for a language model. Use .txt, .jsonl, .parquet or .csv")


def _json_records(path: Path, columns: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    with opened_as_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_RECORD), ""), 1):
            where = f"{path}, line {number}"
            if len(line) == _LONGEST_RECORD:
                raise InputError(f"{where}: a line may have at most {_LONGEST_RECORD:,} characters")
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{where}: each line must be JSON, but: {getattr(error, 'msg', error)}") from None
            yield record[_column(list(record), columns, where)] if isinstance(record, dict) else record, where


def _column(names: Sequence[str], wanted: tuple[str, ...], where: object) -> str:
    by_folded = {name.strip().casefold(): name for name in names}
    for name in wanted:
        if name in names or name.casefold() in by_folded:
            return name if name in names else by_folded[name.casefold()]
    raise InputError(f"{where} has no {' or '.join(wanted)}, only {', '.join(names[:8])}. Name one in data.text")


def _encode(record: Any, where: str | None, tokenizer: ChatTokenizer) -> list[int]:
    if where is None:
        return tokenizer.encode(record)
    try:
        if isinstance(record, str):
            record.encode()  # JSON can spell half of a surrogate pair, which is no text.
            end = tokenizer.special_ids["eos"]
            return [*tokenizer.opening, *tokenizer.encode(record), *([] if end is None else [end])]
        if isinstance(record, list) and all(isinstance(each, Mapping) and "role" in each for each in record):
            chat = tokenizer.render_chat(record)
            chat.encode()
            return tokenizer.encode(chat)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
    raise InputError(f'{where}: expected a text, or a list of messages such as {{"role": "user", "content": "Hi"}}')
