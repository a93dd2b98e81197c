"""The lock that lets many threads share one engine core, and keeps signals out of a step."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from kvboost.errors import KVBoostError

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(signal.valid_signals())


class StepLock:
    """A first come, first served lock. Only one thread at a time queues to run a step."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()  # thread ids; the first holds the lock
        self._stepper: int | None = None

    def step_until(self, ready: Callable[[], object], step: Callable[[], object]) -> None:
        """Run steps, or wait while another thread runs them, until `ready` returns true."""
        while not ready():
            with _signals_deferred():
                with self._changed:
                    self._refuse_reentry()
                    if ready():
                        return
                    if self._stepper:
                        self._changed.wait()
                        continue
                    self._stepper = threading.get_ident()
                with self._acquired():
                    step()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the lock for a block, during which no other thread runs a step."""
        with _signals_deferred(), self._acquired():
            yield

    @contextmanager
    def _acquired(self) -> Iterator[None]:
        me = threading.get_ident()
        self._refuse_reentry()
        try:
            with self._changed:
                self._queue.append(me)
                self._changed.wait_for(lambda: self._queue[0] == me)
            yield
        finally:
            with self._changed:
                self._queue.remove(me)
                if self._stepper == me:
                    self._stepper = None
                self._changed.notify_all()

    def _refuse_reentry(self) -> None:
        with self._changed:
            if threading.get_ident() in self._queue:
                raise KVBoostError("the engine cannot be called from inside its own forward pass")


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Delay Python's signal handlers until the block ends, so that Ctrl-C cannot split a step."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    handlers: dict[int, Handler] = {}
    caught: dict[int, FrameType | None] = {}
    deferring = False

    def defer(number: int, frame: FrameType | None) -> None:
        # A handler may raise while handlers are being swapped, and leave this one installed.
        if deferring:
            caught[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, defer)
        deferring = True
        yield
    finally:
        deferring = False
        with ExitStack() as delayed:  # every handler runs, even if another raises
            for arrived, frame in reversed(caught.items()):
                delayed.callback(handlers[arrived], arrived, frame)
            for replaced, original in handlers.items():
                signal.signal(replaced, original)
