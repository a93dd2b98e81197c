"""Takes turns at the loop on behalf of coroutines, which cannot."""

import threading
import time
from collections.abc import Callable

from kvboost.engine.background import exiting
from kvboost.engine.request import Request
from kvboost.errors import ClosedError

LINGER, GLANCE = 50, 0.1  # the thread ends after so many idle waits of so many seconds
HANDOVER = 0.003  # seconds to send a first token, before a step takes the GIL and the cores


class Pump:
    """One thread for them all, since each thread that computes brings its own OpenMP team."""

    def __init__(self, step: Callable[[], None], after: Callable[[Request], None]) -> None:
        self._step, self._after = step, after
        self._changed, self._working = threading.Condition(), False
        self._requests: set[Request] = set()
        self.death: BaseException | None = None

    def follow(self, request: Request, submit: Callable[[Request], None]) -> None:
        """Run steps until the request is over."""
        with self._changed:
            self._wake()
            submit(request)
            self._requests.add(request)

    def _wake(self) -> None:
        if self.death:
            raise self._dead()
        if not self._working:
            threading.Thread(target=self._work, name="kvboost-pump", daemon=False).start()
            self._working = True
        self._changed.notify()

    def _work(self) -> None:
        try:
            while self._has_work():
                self._step_all()
        except BaseException as error:
            with self._changed:
                self.death = error
            self._fail(self._dead())

    def _has_work(self) -> bool:
        with self._changed:
            for request in [each for each in self._requests if each.over]:
                self._requests.remove(request)
                self._after(request)
            for _ in range(LINGER):
                if self._requests or exiting():
                    break
                self._changed.wait(GLANCE)
            self._working = bool(self._requests) and not exiting()
            return self._working

    def _step_all(self) -> None:
        with self._changed:
            unread = [each for each in self._requests if not each.spans]
        try:
            self._step()
        except Exception as error:  # the loop has started over, or is closed
            self._fail(error)
        if any(each.spans for each in unread):
            time.sleep(HANDOVER)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            for request in [each for each in self._requests if not each.over]:
                request.cancelled = True
                request.end(error)

    def _dead(self) -> ClosedError:
        return ClosedError(f"the inference thread has died of {type(self.death).__name__}")
