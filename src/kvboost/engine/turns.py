"""Lets many threads use one loop. Whichever caller is waiting runs the next step, for all.

A thread of the engine's own would bring a second OpenMP team, and two teams slow each other down.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken = False
        self._queued = 0

    def step_until(self, ready: Callable[[], object], step: Callable[[], None]) -> None:
        """Run steps, or wait while another thread does, until `ready` is true."""
        while not ready():
            with _interrupts_deferred():
                with self._changed:
                    if ready():
                        return
                    if self._taken or self._queued:
                        self._changed.wait()
                        continue
                    self._taken = True
                try:
                    step()
                finally:
                    self._release()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Have the loop alone, ahead of the next step."""
        with _interrupts_deferred():
            with self._changed:
                self._queued += 1
                try:
                    self._changed.wait_for(lambda: not self._taken)
                finally:
                    self._queued -= 1
                self._taken = True
            try:
                yield
            finally:
                self._release()

    def _release(self) -> None:
        with self._changed:
            self._taken = False
            self._changed.notify_all()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it never lands in half-done bookkeeping."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: caught.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, caught[0])
