"""A circuit breaker, which stops calls to a failing tier and logs the failure once."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

log = logging.getLogger("kvboost")

INITIAL_BACKOFF, MAX_BACKOFF = 1.0, 30.0  # seconds


class CircuitBreaker:
    """Suspends an operation after it fails, with a backoff that doubles until it succeeds."""

    def __init__(self, operation: str, secrets: Sequence[str]) -> None:
        self._operation, self._secrets = operation, secrets
        self._backoff = self._retry_at = 0.0
        self.failures = 0

    @property
    def allows_calls(self) -> bool:
        return time.monotonic() >= self._retry_at

    @property
    def is_failing(self) -> bool:
        return bool(self._backoff)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Record an error in the block instead of raising it. Success resets the backoff."""
        with self.record_errors():
            yield
            self._backoff = 0

    @contextmanager
    def record_errors(self) -> Iterator[None]:
        """Run a related call, whose success does not show that the operation works again."""
        try:
            yield
        except Exception as error:  # each library has its own errors, and a tier is optional
            if not self._backoff:
                reason = redact_error(error, self._secrets)
                log.warning("%s failed, so requests go on without it: %a", self._operation, reason)
            self.failures += 1
            self._backoff = min(MAX_BACKOFF, 2 * self._backoff or INITIAL_BACKOFF)
            self._retry_at = time.monotonic() + self._backoff


def redact_error(error: Exception, secrets: Sequence[str]) -> str:
    """Return the first line of an error, shortened and with `secrets` masked."""
    reason = f"{type(error).__name__}: {error}".partition("\n")[0]
    for secret in secrets:
        reason = reason.replace(secret, "***")
    return reason[:300]
