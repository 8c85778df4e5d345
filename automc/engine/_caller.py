"""Leaves the calling program's logging, signal handlers and random state as a run found them."""

import faulthandler
import logging
import random
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch


@contextmanager
def keeping_the_callers_state() -> Iterator[None]:
    """Tune leaves a signal handler behind, and Ray and automc both seed or draw from the global generators."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None and signal.getsignal(number) != handler:
                    signal.signal(number, handler)


@contextmanager
def logged_to(path: Path) -> Iterator[None]:
    """Appends all that is printed to a file. Whatever took that file for `sys.stderr` lets go of it afterwards."""
    dumped_faults = faulthandler.is_enabled()
    with path.open("a", buffering=1) as log:
        try:
            with redirect_stdout(log), redirect_stderr(log):
                yield
        finally:
            if not dumped_faults:
                faulthandler.disable()
            for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
                # A placeholder for a logger has no handlers.
                for handler in getattr(logger, "handlers", ()):
                    if isinstance(handler, logging.StreamHandler) and handler.stream is log:
                        handler.setStream(sys.stderr)
