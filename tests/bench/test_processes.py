import os

import pytest

from kvboost import KVBoostError
from kvboost.bench.processes import in_new_process


def test_a_process_that_dies_is_reported_as_an_error():
    with pytest.raises(KVBoostError, match="may have run out of memory"):
        in_new_process(os._exit, 1)


def test_a_new_process_takes_no_options_from_the_environment(monkeypatch):
    monkeypatch.setenv("KVBOOST_WEIGHT_BUDGET", "1GB")
    assert in_new_process(os.getenv, "KVBOOST_WEIGHT_BUDGET") is None
