"""Keeps Ctrl-C, timeouts and other signal handlers out of half-done bookkeeping."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(signal.valid_signals())


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's handlers run when the block ends. They only ever run in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Handler] = {}
    caught: dict[int, FrameType | None] = {}
    deferring = False

    def stand_in(number: int, frame: FrameType | None) -> None:
        # A handler may raise while they are being swapped, so one that is left behind is harmless.
        if deferring:
            caught[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, stand_in)
        deferring = True
        yield
    finally:
        deferring = False
        with ExitStack() as late:  # each runs, even if another raises
            for each, frame in reversed(caught.items()):
                late.callback(handlers[each], each, frame)
            for each, original in handlers.items():
                signal.signal(each, original)
