"""Turns Ctrl-C and SIGTERM into a request that the driver meets at the end of a chunk."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred(caught: list[int]) -> Iterator[None]:
    """Collect signals in a list. A second Ctrl-C interrupts at once."""

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    on_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
