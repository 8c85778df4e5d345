"""The lock on a run folder. The system frees it when its process ends, however that happens."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from automc.core import InputError

# `is_locked` holds it for an instant, which must not turn a search away.
_WAIT_SECONDS = 1.0


@contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = FileLock(path, timeout=_WAIT_SECONDS)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another search is running in {path.parent}. Choose another `output`.") from None
    except OSError as error:
        raise InputError(f"{path.parent} is not writable: {error.strerror}. Choose another `output`.") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Whether any process holds the lock.

    Unlike FileLock, this needs no right to write, and two who ask at once do not see each other.
    """
    import fcntl  # Here, since loading a model must work on systems that lack it.

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    return False
