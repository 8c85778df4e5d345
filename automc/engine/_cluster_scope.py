"""Changes to the process and its disk that last for one block."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# Its input closes when its parent dies. The pause lets Ray's processes die too, and stop writing.
_JANITOR = "import shutil, sys, time; sys.stdin.read(); time.sleep(3); shutil.rmtree(sys.argv[1], ignore_errors=True)"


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
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as janitor,
    ):
        try:
            yield Path(folder)
        finally:
            janitor.kill()
