"""The background thread that steps the engine for async requests."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from kvboost.engine.sequence import Sequence
from kvboost.errors import ClosedError
from kvboost.process import python_is_exiting

if TYPE_CHECKING:
    from kvboost.engine.client import EngineClient

IDLE_WAITS, IDLE_WAIT_SECONDS = 50, 0.1  # after which the thread ends
FIRST_TOKEN_PAUSE = 0.003  # seconds to send a first token, before a step takes the GIL and cores


class EngineThread:
    """Exists only while it has work. It alternates between a step and one queued call."""

    def __init__(self, client: "EngineClient") -> None:
        self._client = client
        self._changed, self._is_running = threading.Condition(), False
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._busy_since: float | None = None
        self.sequences: set[Sequence] = set()
        self.fatal_error: BaseException | None = None

    @property
    def busy_seconds(self) -> float:
        """For how long the present step or call has run, or 0 if there is none."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    def submit(self, sequence: Sequence) -> None:
        with self._changed:
            scheduler = self._client.core.scheduler  # raises if the engine is closed
            self._start()
            scheduler.add([sequence])
            self.sequences.add(sequence)

    def call(self, function: Callable[[], Any]) -> Future[Any]:
        """Queue a call that computes with torch, so that it uses this thread's OpenMP team."""
        with self._changed:
            self._start()
            self._calls.append((function, future := Future[Any]()))
        return future

    def _start(self) -> None:
        if self.fatal_error:
            raise self._death_error()
        if python_is_exiting():
            raise ClosedError("Python is exiting, so only blocking calls such as `generate` work")
        if not self._is_running:
            threading.Thread(target=self._run, name="kvboost-engine", daemon=False).start()
            self._is_running = True
        self._changed.notify()

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                for work in self._step, self._call_next:
                    self._busy_since = time.monotonic()
                    work()
                self._busy_since = None
        except BaseException as error:
            with self._changed:
                self.fatal_error = error
            self._fail_all(self._death_error())
            for _, future in self._calls:
                if future.set_running_or_notify_cancel():
                    future.set_exception(self._death_error())

    def _wait_for_work(self) -> bool:
        with self._changed:
            done = [sequence for sequence in self.sequences if sequence.is_done]
            self.sequences.difference_update(done)
            self._client.release(done)
            for _ in range(IDLE_WAITS):
                if self.sequences or self._calls or python_is_exiting():
                    break
                self._changed.wait(IDLE_WAIT_SECONDS)
            self._is_running = bool(self.sequences or self._calls) and not python_is_exiting()
            return self._is_running

    def _step(self) -> None:
        with self._changed:
            if not self.sequences:
                return
            prefilling = [x for x in self.sequences if not x.output.is_prefilled]
        try:
            self._client.step()
        except Exception as error:  # the scheduler has started over, or the engine is closed
            self._fail_all(error)
        if any(sequence.output.is_prefilled for sequence in prefilling):
            time.sleep(FIRST_TOKEN_PAUSE)

    def _call_next(self) -> None:
        if not self._calls:
            return
        function, future = self._calls.popleft()
        if future.set_running_or_notify_cancel():
            try:
                with self._client.between_steps():
                    future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    def _fail_all(self, error: BaseException) -> None:
        with self._changed:
            for sequence in [sequence for sequence in self.sequences if not sequence.is_done]:
                self._client.abort(sequence)
                sequence.output.fail(error)

    def _death_error(self) -> ClosedError:
        return ClosedError(f"the engine thread has died of {type(self.fatal_error).__name__}")
