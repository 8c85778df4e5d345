import glob
from pathlib import Path

from automc.core import InputError
from automc.data._examples import Examples
from automc.data._folder import read_folder
from automc.data._parquet import read_parquet

_READERS = {".parquet": read_parquet, ".pq": read_parquet}


def read_files(pattern: str, label: str, key: str) -> Examples:
    """Read a folder, a file, or the files that match a glob; `key` names the setting in errors."""
    path = Path(pattern)
    if path.is_dir():
        return read_folder(path)
    paths = [path] if path.exists() else _matches(path)
    if not paths:
        raise InputError(f"{key}: {'no file matches' if glob.has_magic(pattern) else 'there is no'} {pattern}")
    for path in paths:
        if path.suffix.lower() not in _READERS:
            raise InputError(
                f"{key}: {path} is in a format that is not supported. "
                "Use .parquet files, a folder with a subfolder for each class, or data.source"
            )
    return _READERS[paths[0].suffix.lower()](paths, label)


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally: a project may well live in `work [old]`.
    root = next(parent for parent in pattern.parents if parent.exists())
    # Unlike `Path.glob`, this passes over hidden files, such as the `._train.parquet` that macOS leaves.
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names)]
