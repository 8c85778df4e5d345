from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty
from threading import Thread
from typing import Any

_POLL_SECONDS = 0.2


def relayed(work: Callable[[], object], queue: Any) -> Iterator[Any]:
    """Runs `work` in a thread, yields what it puts in the queue, and then yields its value."""
    result: Future[object] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    while not (result.done() and queue.empty()):
        with suppress(Empty):
            yield queue.get(timeout=_POLL_SECONDS)
    yield result.result()
