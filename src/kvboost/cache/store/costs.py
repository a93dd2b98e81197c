"""Measured costs, which decide whether to load KV from a tier or to prefill it."""

import time

NEGLIGIBLE_SECONDS = 0.1  # a load that is faster than this is never skipped


class CostEstimator:
    """A moving average of seconds per unit.

    The estimate expires `max_age` seconds after the last measurement, so that a slow tier is tried
    again.
    """

    def __init__(self, max_age: float = float("inf")) -> None:
        self._max_age, self._measured_at = max_age, 0.0
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: int) -> None:
        decay = 0.5 if self.estimate(1) else 0
        self._seconds, self._units = decay * self._seconds + seconds, decay * self._units + units
        self._measured_at = time.monotonic()

    def estimate(self, units: int) -> float | None:
        """Return the expected seconds for `units`, or None without a recent measurement."""
        if not self._units or time.monotonic() - self._measured_at > self._max_age:
            return None
        return units * self._seconds / self._units


def loading_is_faster(load_seconds: float | None, prefill_seconds: float | None) -> bool:
    """Return whether loading beats prefilling. A negligible or unmeasured cost counts as a win."""
    return (
        load_seconds is None
        or prefill_seconds is None
        or load_seconds < max(prefill_seconds, NEGLIGIBLE_SECONDS)
    )
