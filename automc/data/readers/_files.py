"""Finds the reader for each split's files."""

import glob
from collections.abc import Callable
from pathlib import Path

from automc.config import AnnotatedImages, DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data.readers._columns import choose_columns, examples_of
from automc.data.readers._delimited import read_delimited
from automc.data.readers._folder import read_folder
from automc.data.readers._json_lines import read_json_lines
from automc.data.readers._layouts import refuse_other_layouts, unsupported_file
from automc.data.readers._lines import read_lines
from automc.data.readers._parquet import read_parquet
from automc.data.readers._table import Table


def read_files(config: DataConfig, read: Callable[[Path, str, DataConfig], Table] | None = None) -> dict[str, Examples]:
    """Reads each split's examples.

    Each split is a folder, a file, or the files that match a glob. `read` is in place of `read_table`.
    """
    written = config.files()
    for name, files in written.items():
        if isinstance(files, AnnotatedImages):
            raise InputError(
                f"data.{name}: images with annotations or masks are for `task: detection` or `segmentation`"
            )
    paths = {name: Path(str(pattern)) for name, pattern in written.items()}
    files_of = {name: files_matching(path, f"data.{name}") for name, path in paths.items() if not path.is_dir()}
    read = read or read_table
    tables = {name: [read(file, f"data.{name}", config) for file in found] for name, found in files_of.items()}
    if len(tables) < len(paths) and (config.features or config.text or (config.group and "train" not in tables)):
        raise InputError("data.features, data.text and data.group name columns, which a folder of images does not have")
    columns = choose_columns(config, tables) if tables else None
    examples = {}
    for name, path in paths.items():
        may_lack_labels = name == "train" and "validation" in paths
        if columns and name in tables:
            examples[name] = examples_of(tables[name], columns, name == "train", may_lack_labels)
        else:
            refuse_other_layouts(path, f"data.{name}", config)
            examples[name] = read_folder(path, config.unlabelled, may_lack_labels)
    return examples


def files_matching(pattern: Path, key: str) -> list[Path]:
    paths = [pattern] if pattern.exists() else _matches(pattern)
    if not paths:
        raise InputError(f"{key}: {'no file matches' if glob.has_magic(str(pattern)) else 'there is no'} {pattern}")
    return paths


def read_table(path: Path, key: str, config: DataConfig) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return read_parquet(path)
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, (*config.text, *config.features, *(() if config.unlabelled else config.label)))
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(path)
    if suffix == ".txt" and len(config.text) == 1:
        return read_lines(path, config.text)
    raise unsupported_file(path, key)


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally: a project may well live in `work [old]`.
    root = next(parent for parent in pattern.parents if parent.exists())
    # Unlike `Path.glob`, this passes over hidden files, such as the `._train.parquet` that macOS leaves.
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names)]
