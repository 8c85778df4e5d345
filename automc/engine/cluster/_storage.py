"""`cluster.storage`: a bucket or a folder that every node can read."""

import hashlib
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

from pyarrow import ArrowException
from pyarrow.fs import FileSystem

from automc.config import without_credentials
from automc.core import AutomcError, InputError

BlobRef = Callable[[], bytes]
"""Fetches something, on any node."""


@contextmanager
def open_storage(uri: str | None, run: Path) -> Iterator[Callable[[bytes], BlobRef] | None]:
    """Yields a function that stores bytes until the block ends. What a killed `run` left there goes too."""
    if uri is None:
        yield None
        return

    def put(content: bytes) -> BlobRef:
        path = f"{folder}/{uuid4().hex}"
        with _explained(uri), files.open_output_stream(path) as stream:
            stream.write(content)
        return partial(_fetch, uri, path, hashlib.sha256(content).digest())

    with _explained(uri):
        files, root = FileSystem.from_uri(uri)
        name = hashlib.sha256(f"{socket.gethostname()} {run.resolve()}".encode()).hexdigest()[:32]
        folder = f"{root.rstrip('/')}/automc-{name}"
        files.create_dir(folder)
    try:
        yield put
    finally:
        with suppress(OSError):
            files.delete_dir(folder)


def _fetch(uri: str, path: str, digest: bytes) -> bytes:
    with _explained(uri), FileSystem.from_uri(uri)[0].open_input_stream(path) as stream:
        content = stream.read()
    # It is about to be unpickled, and others may be able to write there.
    if hashlib.sha256(content).digest() != digest:
        raise AutomcError(f"cluster.storage: {path} has changed since it was written")
    return content


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ArrowException) as error:
        raise InputError(without_credentials(f"cluster.storage: {uri} cannot be used: {error}")) from None
