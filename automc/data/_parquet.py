from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from automc.core import InputError
from automc.data._examples import Examples, Picture

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def read_parquet(paths: Sequence[Path], label: str) -> Examples:
    """Files with a column of encoded images and a column of labels."""
    labels: list[object] = []
    starts, columns = [], []
    for path in paths:
        with _opened(path) as file:
            schema = file.schema_arrow
            if label not in schema.names:
                raise InputError(f"{path} has no column {label!r}. Set data.label to one of: {', '.join(schema.names)}")
            columns.append(_image_column(schema, label, path))
            starts.append(len(labels))
            labels += file.read([label])[label].to_pylist()

    def locate(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return f"{paths[index]}, row {row - starts[index]}"

    def pictures() -> Iterator[Picture]:
        for path, column in zip(paths, columns, strict=True):
            with _opened(path) as file:
                for batch in file.iter_batches(256, columns=[column]):
                    yield from (_picture(cell, path) for cell in batch[column].to_pylist())

    return Examples(labels, locate, pictures)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).strip()}") from None


def _image_column(schema: pa.Schema, label: str, path: Path) -> str:
    found = [field.name for field in schema if field.name != label and _holds_files(field.type)]
    if len(found) == 1:
        return found[0]
    if "image" in found:
        return "image"
    if found:
        raise InputError(f"{path} has several columns of images ({', '.join(found)}). Name the right one 'image'")
    raise InputError(
        f"{path} has no column of images (binary, or a struct of bytes and path) among: {', '.join(schema.names)}"
    )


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
