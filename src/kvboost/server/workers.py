"""Runs the work that a request causes in threads, within its API key's share of the processor."""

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
KEYLESS_CALLS = 4  # at a time. A key gets one
# While another key is active, a key's calls may take this share of the time, after a first burst.
TIME_SHARE, BURST_SECONDS, RECENT_SECONDS = 0.1, 0.5, 60

Result = TypeVar("Result")


@dataclass
class _Account:
    calls: asyncio.Semaphore = field(default_factory=asyncio.Semaphore)
    last_active: float = 0
    paid_until: float = 0  # the time at which its share will have covered its work so far


class Workers:
    """For parsing, templates, tokenizing, grammars and large responses. The event loop calls it."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_THREADS, "kvboost-request")
        self._accounts = defaultdict[str | None, _Account](_Account)
        self._accounts[None] = _Account(asyncio.Semaphore(KEYLESS_CALLS))

    async def run(self, caller: Caller, work: Callable[[], Result]) -> Result:
        """Call `work` in the caller's turn. If the caller leaves before then, it is not called."""
        account = self._accounts[caller.tenant]
        account.last_active = time.monotonic()
        await account.calls.acquire()
        try:
            wait = account.paid_until - time.monotonic() - BURST_SECONDS / TIME_SHARE
            await asyncio.sleep(wait if self._has_others(account) else 0)
            start, loop = time.monotonic(), asyncio.get_running_loop()
            running = loop.run_in_executor(self._threads, copy_context().run, work)
        except BaseException:
            account.calls.release()
            raise

        def charge(done: asyncio.Future[Result]) -> None:
            if self._has_others(account):
                seconds = time.monotonic() - start
                account.paid_until = max(account.paid_until, start) + seconds / TIME_SHARE
            account.calls.release()
            if not done.cancelled():
                done.exception()  # which its caller may no longer be there to take

        running.add_done_callback(charge)  # so a caller that leaves still pays, and holds its turn
        return await asyncio.shield(running)

    def _has_others(self, account: _Account) -> bool:
        since = time.monotonic() - RECENT_SECONDS
        return any(
            x is not account and x.last_active > max(0, since) for x in self._accounts.values()
        )
