"""Lets many threads use one loop. Whichever caller is waiting runs the next step, for all.

A thread of the engine's own would bring a second OpenMP team, and two teams slow each other down.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvboost.engine.signals import signals_deferred
from kvboost.errors import KVBoostError


class StepLock:
    """First come, first served. At most one of the threads in line is there to run a step."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()  # of threads; the first has the loop
        self._stepper: int | None = None

    def step_until(self, ready: Callable[[], object], step: Callable[[], None]) -> None:
        """Run steps, or wait while another thread does, until `ready` is true."""
        while not ready():
            with signals_deferred():
                with self._changed:
                    self._refuse_reentry()
                    if ready():
                        return
                    if self._stepper:
                        self._changed.wait()
                        continue
                    self._stepper = threading.get_ident()
                with self._turn():
                    step()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Have the loop alone."""
        with signals_deferred(), self._turn():
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        me = threading.get_ident()
        self._refuse_reentry()
        try:
            with self._changed:
                self._line.append(me)
                self._changed.wait_for(lambda: self._line[0] == me)
            yield
        finally:
            with self._changed:
                self._line.remove(me)
                if self._stepper == me:
                    self._stepper = None
                self._changed.notify_all()

    def _refuse_reentry(self) -> None:
        with self._changed:
            if threading.get_ident() in self._line:
                raise KVBoostError("the engine cannot be called from inside its own forward pass")
