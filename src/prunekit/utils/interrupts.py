"""Changes that must be made wholly or not at all."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield  # only the main thread is interrupted, and a handler that Python did not set cannot be put back
        return
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)


def run_all(steps: Iterable[Callable[[], object]]) -> None:
    """Run each in turn, even after one has raised. The error comes at the end."""
    with ExitStack() as stack:
        for step in reversed(list(steps)):
            stack.callback(step)
