"""Runs the work that requests cause in threads, within each key's concurrency and rate limit."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import TypeVar

from kvboost.server.access import Caller

MAX_THREADS = 32
KEYLESS_CONCURRENCY = 4  # calls at a time on a server without keys; each API key gets one
# While another key is active, a key's calls may take this share of the time, after a first burst.
TIME_SHARE, BURST_SECONDS, RECENT_SECONDS = 0.1, 0.5, 60

Result = TypeVar("Result")


@dataclass
class _KeyLimits:
    concurrency: asyncio.Semaphore = field(default_factory=asyncio.Semaphore)
    last_active: float = 0
    bucket_empty_at: float = 0  # of a leaky bucket, which each call fills by its duration


class Workers:
    """The threads that parse, render templates, tokenize, compile grammars and encode responses."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_THREADS, "kvboost-request")
        self._limits = defaultdict[str | None, _KeyLimits](_KeyLimits)
        self._limits[None] = _KeyLimits(asyncio.Semaphore(KEYLESS_CONCURRENCY))

    async def run(
        self, caller: Caller, work: Callable[[], Result], *, is_timed: bool = True
    ) -> Result:
        """Call `work` once the key's limits allow, unless the caller is cancelled before then.

        Work that mostly waits for the engine should not be `is_timed` against the rate limit.
        """
        limits = self._limits[caller.tenant]
        limits.last_active = time.monotonic()
        await limits.concurrency.acquire()
        try:
            wait = limits.bucket_empty_at - time.monotonic() - BURST_SECONDS / TIME_SHARE
            await asyncio.sleep(wait if self._has_others(limits) else 0)
            start, loop = time.monotonic(), asyncio.get_running_loop()
            running = loop.run_in_executor(self._threads, copy_context().run, work)
        except BaseException:
            limits.concurrency.release()
            raise

        def finish(done: asyncio.Future[Result]) -> None:
            if is_timed and self._has_others(limits):
                seconds = time.monotonic() - start
                limits.bucket_empty_at = max(limits.bucket_empty_at, start) + seconds / TIME_SHARE
            limits.concurrency.release()
            if not done.cancelled():
                done.exception()  # or asyncio would log the error of a cancelled caller's work

        # A thread cannot be interrupted, so its work counts until it ends, even if cancelled.
        running.add_done_callback(finish)
        return await asyncio.shield(running)

    def _has_others(self, limits: _KeyLimits) -> bool:
        since = max(0, time.monotonic() - RECENT_SECONDS)
        return any(x is not limits and x.last_active > since for x in self._limits.values())
