"""Measured costs, which decide whether loading pays."""

import time

NEGLIGIBLE = 0.1  # seconds of loading that are not worth judging


class Cost:
    """A running mean of seconds per unit. It lapses, so that a slow tier is tried again."""

    def __init__(self, lapse: float = float("inf")) -> None:
        self._lapse, self._measured_at = lapse, 0.0
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: int) -> None:
        kept = 0.5 if self.estimate(1) else 0
        self._seconds, self._units = kept * self._seconds + seconds, kept * self._units + units
        self._measured_at = time.monotonic()

    def estimate(self, units: int) -> float | None:
        if not self._units or time.monotonic() - self._measured_at > self._lapse:
            return None
        return units * self._seconds / self._units


def pays(loading: float | None, computing: float | None) -> bool:
    """What has not been measured is given a try."""
    return loading is None or computing is None or loading < max(computing, NEGLIGIBLE)
