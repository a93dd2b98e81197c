"""Healing and live audits, which prefill in idle time what was served from approximate KV."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kvboost.engine.outputs import OutputState
from kvboost.engine.request import Request, Task
from kvboost.engine.sequence import Sequence
from kvboost.options import Generation, GenerationMode, Options
from kvboost.results import TokenKind
from kvboost.sampling.divergence import divergence

BACKLOG = 32  # tasks; older ones are dropped
QUIET_SECONDS = 0.05  # after a request, so that back-to-back calls never wait for a background step


@dataclass(frozen=True, eq=False)
class BackgroundTask:
    """Healing prefills a served prompt and its output exactly. An audit answers it again."""

    served: Sequence
    is_audit: bool


class BackgroundTasks:
    """Runs tasks as background requests, newest first, in a thread that ends when it is idle.

    The scheduler aborts a background request as soon as another arrives, and keeps its KV. The
    task then continues after the next request has ended.
    """

    def __init__(
        self, options: Options, run: Callable[[Request, Callable[[], bool]], Sequence]
    ) -> None:
        self._options, self._run = options, run
        self._lock = threading.RLock()  # a stream may be garbage-collected while it is held
        self._tasks: deque[BackgroundTask] = deque(maxlen=BACKLOG)
        self._is_running = self._request_ended = False
        self._random = random.Random()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._tasks.clear()
            self._healed = self._audited = self._compared = self._agreed = 0
            self._divergence = 0.0

    def stats(self) -> dict[str, Any]:
        with self._lock:
            return {
                "idle_backlog": len(self._tasks),
                "healed_requests": self._healed,
                "audited_requests": self._audited,
                "audit_agreement": self._agreed / self._compared if self._compared else None,
                "audit_divergence": self._divergence / self._audited if self._audited else None,
            }

    def after(self, sequence: Sequence) -> None:
        """Queue the tasks for a sequence whose caller is done with it, and resume any others."""
        output = sequence.output
        with self._lock:
            if (
                sequence.request.is_user_request
                and output.count(TokenKind.MOVED)
                and not output.error
            ):
                if output.finish_reason and self._random.random() < self._options.audit_rate:
                    self._tasks.append(BackgroundTask(sequence, is_audit=True))
                if self._options.heal:
                    self._tasks.append(BackgroundTask(sequence, is_audit=False))
            self._request_ended = True
            if self._tasks and not self._is_running and not python_is_exiting():
                threading.Thread(target=self._work, name="kvboost-idle", daemon=False).start()
                self._is_running = True

    def _work(self) -> None:
        interrupted = False
        while task := self._next_task(interrupted):
            try:
                output = self._run(
                    self._request(task), partial(self._tasks.__contains__, task)
                ).output
            except Exception:  # the task is dropped, which loses only an optimisation
                output = None
            if output and not output.error:
                interrupted = not (output.finish_reason if task.is_audit else output.is_prefilled)
            else:
                interrupted, output = False, None
            with self._lock:
                if not interrupted and task in self._tasks:
                    self._tasks.remove(task)
                    if output:
                        self._record(task, output)

    def _next_task(self, interrupted: bool) -> BackgroundTask | None:
        """Wait for a quiet moment and return the newest task, or None if the thread should end."""
        while True:
            with self._lock:
                engine_is_busy = interrupted and not self._request_ended
                if not self._tasks or engine_is_busy or python_is_exiting():
                    self._is_running = False
                    return None
                if not self._request_ended:
                    return self._tasks[-1]
                self._request_ended = interrupted = False
            time.sleep(QUIET_SECONDS)

    def _request(self, task: BackgroundTask) -> Request:
        served, output = task.served.request, task.served.output
        exact = replace(
            served,
            mode=GenerationMode.PREFIX_CACHE,
            is_user_request=False,
            read_only=not self._options.heal,
            may_truncate=False,
            background=True,
        )
        if task.is_audit:
            limit = len(output.token_ids) if output.finish_reason == "length" else served.max_tokens
            return replace(
                exact,
                generation=replace(served.generation, do_sample=False),
                max_tokens=1 if served.generation.samples else limit,
            )
        # The last output token never had KV, and may have no slot or position left for it.
        return replace(
            exact,
            prompt=np.append(served.prompt, output.token_ids[:-1]).astype(np.int32),
            task=Task.PREFILL_ONLY,
            generation=Generation(),
            max_tokens=0,
            original_prompt_length=len(served.prompt),
        )

    def _record(self, task: BackgroundTask, exact: OutputState) -> None:
        served = task.served.output
        if not task.is_audit:
            self._healed += 1
        elif exact.first_logits is not None and served.first_logits is not None:
            self._audited += 1
            self._divergence += divergence(exact.first_logits, served.first_logits)
            if not task.served.request.generation.samples:  # sampled outputs differ anyway
                self._compared += 1
                self._agreed += exact.token_ids == served.token_ids


def python_is_exiting() -> bool:
    """Return whether the interpreter is waiting for non-daemon threads to end."""
    return not threading.main_thread().is_alive()
