"""Changes to the process and its disk that last for one block."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# The pause lets Ray's processes die too, and stop writing.
_REMOVE_FOLDER = "import shutil, time; time.sleep(3); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    try:
        os.environ.update(values)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """A folder that is removed after the block, even if this process is killed."""
    with (
        tempfile.TemporaryDirectory(prefix="automc-", dir=parent, ignore_cleanup_errors=True) as folder,
        if_killed(_REMOVE_FOLDER, folder),
    ):
        yield Path(folder)


@contextmanager
def if_killed(code: str, *arguments: str) -> Iterator[None]:
    """Have another Python run `code` if this process dies inside the block, which closes that one's input."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", f"import sys; sys.stdin.read()\n{code}", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()
