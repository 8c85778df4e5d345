"""Reaches llama.cpp, through the C interface that `llama-cpp-python` exposes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from automc.core import InputError


@cache
def llama() -> Any:
    try:
        import gguf  # noqa: F401
        import llama_cpp
    except ImportError as error:
        raise InputError(f"The runtime llamacpp needs an extra: pip install 'automc[llamacpp]' ({error})") from None
    with _logging_to([], llama_cpp):
        llama_cpp.llama_backend_init()
    return llama_cpp


def captured_log() -> Any:
    """A context that collects llama.cpp's log in a list, where it would otherwise go to stderr."""
    return _logging_to([], llama())


def failure(log: list[str]) -> str:
    """The line of a log that says what went wrong."""
    return next((line.strip() for line in log if "error" in line or "failed" in line), "llama.cpp gave no reason")


@contextmanager
def _logging_to(lines: list[str], library: Any) -> Iterator[list[str]]:
    callback = library.llama_log_callback(lambda _level, text, _data: lines.append(text.decode(errors="replace")))
    before, data = library.llama_log_callback(), ctypes.c_void_p()
    library.llama_log_get(ctypes.byref(before), ctypes.byref(data))
    library.llama_log_set(callback, None)
    try:
        yield lines
    finally:
        library.llama_log_set(before, data)
