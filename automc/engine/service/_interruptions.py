"""Two ways in which a search ends early, and can be resumed."""

import errno
import signal
import sys
import threading
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager

from automc.core import AutomcError, InputError
from automc.store import RunFolder

_POLL_SECONDS = 0.5


def refuse_windows() -> None:
    """Running, following and stopping a search need Unix's signals and file locks."""
    if sys.platform == "win32":
        raise InputError("Searches need Linux or macOS. On Windows, run automc in WSL.")


@contextmanager
def stopping_on_request(folder: RunFolder) -> Iterator[None]:
    """Lets `automc stop` act as Ctrl-C does, which reaches only a search in the main thread."""
    refuse_windows()
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    over = threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if folder.stop_requested():
                interrupt_main(signal.SIGUSR2)
                return

    # A job in the background ignores SIGINT, and Tune takes SIGUSR1 for itself.
    previous = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    threading.Thread(target=watch, name="automc-stop", daemon=True).start()
    try:
        yield
    finally:
        over.set()
        signal.signal(signal.SIGUSR2, previous)


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise AutomcError("The disk is full. Make room, and the same command resumes the search") from error
