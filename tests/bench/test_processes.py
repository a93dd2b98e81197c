import os

import pytest

from kvboost import KVBoostError
from kvboost.bench.processes import in_new_process


def test_a_process_that_dies_is_reported_as_an_error():
    with pytest.raises(KVBoostError, match="may have run out of memory"):
        in_new_process(os._exit, 1)
