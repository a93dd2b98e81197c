from concurrent.futures import ThreadPoolExecutor

import pytest

from kvboost.bench import processes
from tests.bench.roofline import shorten_roofline


@pytest.fixture(autouse=True)
def _short_roofline(monkeypatch):
    shorten_roofline(monkeypatch)


@pytest.fixture
def in_threads(monkeypatch):
    """Runs in a thread what a benchmark would run in a new process, which saves importing torch."""
    monkeypatch.setattr(
        processes,
        "ProcessPoolExecutor",
        lambda workers, _, initializer: ThreadPoolExecutor(workers, initializer=initializer),
    )
