"""Keeps a failing tier out of the way, and says so once."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger("kvboost")

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0


class Breaker:
    """After a failure, the work is left alone for a pause that doubles until it succeeds."""

    def __init__(self, work: str, secrets: Sequence[str]) -> None:
        self._work, self._secrets = work, secrets
        self._pause = self._resumes = 0.0
        self.failures = 0

    @property
    def allows(self) -> bool:
        return time.monotonic() >= self._resumes

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """An error ends the block, and nothing more."""
        try:
            yield
        except Exception as error:  # each client has its own, and the cache is only an optimisation
            if not self._pause:
                reason = scrubbed(error, self._secrets)
                log.warning("%s failed, so requests go on without it: %a", self._work, reason)
            self.failures += 1
            self._pause = min(LONGEST_PAUSE, 2 * self._pause or FIRST_PAUSE)
            self._resumes = time.monotonic() + self._pause
        else:
            self._pause = 0


def scrubbed(error: Exception, secrets: Sequence[str]) -> str:
    reason = f"{type(error).__name__}: {error}".partition("\n")[0]
    for secret in secrets:
        reason = reason.replace(secret, "***")
    return reason[:300]
