"""Background tasks, which run while the engine is idle: healing and live audits."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from kvboost.engine.outputs import OutputState
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.options import Options
from kvboost.process import python_is_exiting
from kvboost.results import TokenKind
from kvboost.sampling.divergence import divergence

BACKLOG = 32  # audits; older ones are dropped
QUIET_SECONDS = 0.05  # after a request, so that back-to-back calls never wait for a background step


class IdleEngine(Protocol):
    """What background tasks need of the engine. The scheduler aborts them for any other request."""

    @property
    def num_heals(self) -> int: ...

    def heal(self) -> bool:
        """Run one heal, and return False if another request kept it from ending."""

    def run_in_background(self, request: Request, is_wanted: Callable[[], bool]) -> Sequence: ...


class BackgroundTasks:
    """Runs heals and then audits, newest first, in a thread that ends when there are none.

    An interrupted task keeps its KV, and continues after the next request has ended.
    """

    def __init__(self, options: Options, engine: IdleEngine) -> None:
        self._options, self._engine = options, engine
        self._lock = threading.RLock()  # a stream may be garbage-collected while it is held
        self._audits: deque[Sequence] = deque(maxlen=BACKLOG)  # of these served sequences
        self._is_running = self._request_ended = False
        self._random = random.Random()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._audits.clear()
            self._audited = self._compared = self._agreed = 0
            self._divergence = 0.0

    def stats(self) -> dict[str, Any]:
        with self._lock:
            return {
                "idle_backlog": self._backlog,
                "audited_requests": self._audited,
                "audit_agreement": self._agreed / self._compared if self._compared else None,
                "audit_divergence": self._divergence / self._audited if self._audited else None,
            }

    def after(self, sequence: Sequence) -> None:
        """Perhaps queue an audit of a sequence whose caller is done with it, and resume work."""
        output = sequence.output
        is_approximate = sequence.request.is_user_request and output.count(TokenKind.MOVED)
        with self._lock:
            is_auditable = is_approximate and output.finish_reason and not output.error
            if is_auditable and self._random.random() < self._options.audit_rate:
                self._audits.append(sequence)
            self._request_ended = True
            if self._backlog and not self._is_running and not python_is_exiting():
                with suppress(RuntimeError):  # no thread can be started; the next request retries
                    threading.Thread(target=self._work, name="kvboost-idle", daemon=False).start()
                    self._is_running = True

    @property
    def _backlog(self) -> int:
        return len(self._audits) + self._engine.num_heals

    def _work(self) -> None:
        interrupted = False
        while self._wait_for_quiet(interrupted):
            try:
                interrupted = not (self._engine.heal() if self._engine.num_heals else self._audit())
            except Exception:  # the engine has failed or is closed, and the task is lost
                interrupted = True

    def _wait_for_quiet(self, interrupted: bool) -> bool:
        """Wait for a quiet moment, or return False if the thread should end."""
        while True:
            with self._lock:
                engine_is_busy = interrupted and not self._request_ended
                if not self._backlog or engine_is_busy or python_is_exiting():
                    self._is_running = False
                    return False
                if not self._request_ended:
                    return True
                self._request_ended = interrupted = False
            time.sleep(QUIET_SECONDS)

    def _audit(self) -> bool:
        """Answer the newest sequence again from exact KV. Returns False if it was interrupted."""
        with self._lock:
            if not (served := self._audits[-1] if self._audits else None):
                return True
        exact = None
        with suppress(Exception):  # the audit is dropped
            is_wanted = partial(self._audits.__contains__, served)
            exact = self._engine.run_in_background(self._request(served), is_wanted).output
        if exact and not exact.error and not exact.finish_reason:
            return False
        with self._lock:
            if served in self._audits:
                self._audits.remove(served)
                if exact and not exact.error:
                    self._record(served, exact)
        return True

    def _request(self, served: Sequence) -> Request:
        request, output = served.request, served.output
        limit = len(output.token_ids) if output.finish_reason == "length" else request.max_tokens
        return replace(
            request.as_background(),
            read_only=not self._options.heal,
            generation=replace(request.generation, do_sample=False),
            max_tokens=1 if request.generation.samples else limit,
        )

    def _record(self, served: Sequence, exact: OutputState) -> None:
        output = served.output
        if exact.first_logits is not None and output.first_logits is not None:
            self._audited += 1
            self._divergence += divergence(exact.first_logits, output.first_logits)
            if not served.request.generation.samples:  # sampled outputs differ anyway
                self._compared += 1
                self._agreed += exact.token_ids == output.token_ids
