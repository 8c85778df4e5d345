"""Parquet, with columns of numbers, texts or encoded images."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from automc.core import InputError
from automc.data._examples import Picture
from automc.data.readers._table import Table, rows_in_a_chunk

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_BUFFER_BYTES = 65_536
# Each column of each batch is a Python call, which a wide table would otherwise make for every few cells.
_FEWEST_ROWS = 256


def read_parquet(path: Path) -> Table:
    with _opened(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
    images = _image_column(schema, path)

    def chunks(wanted: Sequence[str]) -> Iterator[Sequence[Any]]:
        with _opened(path) as file:
            for batch in file.iter_batches(
                max(rows_in_a_chunk(len(wanted)), _FEWEST_ROWS), columns=wanted, use_threads=False
            ):
                yield [_cells(batch[name]) for name in wanted]

    def pictures() -> Iterator[Picture]:
        with _opened(path) as file:
            for batch in file.iter_batches(256, columns=[images], use_threads=False):
                yield from (_picture(cell, path) for cell in batch[images].to_pylist())

    # pandas stores an index that is not a plain range as a column.
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    return Table(
        path, names, rows, chunks, lambda row: f"{path}, row {row}", pictures if images else None, _tag_names(schema)
    )


def _tag_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The class names of each list of ClassLabel, in a file that Hugging Face's datasets wrote."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {name: each.get("feature", {}) for name, each in features.items() if isinstance(each, dict)}
        return {name: list(map(str, item["names"])) for name, item in items.items() if "names" in item}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Without a buffer a whole row group is read at once, and it may be the whole file.
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).strip()}") from None


def _cells(column: pa.Array) -> Any:
    is_numeric = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    return column.to_numpy() if is_numeric and not column.null_count else column.to_pylist()


def _image_column(schema: pa.Schema, path: Path) -> str | None:
    found = [field.name for field in schema if _holds_files(field.type)]
    if "image" in found:
        return "image"
    if len(found) > 1:
        raise InputError(f"{path} has several columns of images ({', '.join(found)}). Name the right one 'image'")
    return found[0] if found else None


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return kind in _BINARY


def _picture(cell: bytes | dict | None, path: Path) -> Picture:
    if not isinstance(cell, dict):
        return cell
    # Hugging Face's datasets store only a path for an image that was not embedded.
    if cell["bytes"] is None and cell.get("path"):
        return path.parent / cell["path"]
    return cell["bytes"]
