"""The integer array type for token ids, positions and slots, and operations on it."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]

MIXER = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it carries every bit into the high ones


def common_prefix(a: Ints, b: Ints) -> int:
    """Return the length of the common prefix of `a` and `b`."""
    length = min(len(a), len(b))
    if not length:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def count_distinct(arrays: Iterable[Ints]) -> int:
    """Count the distinct values in arrays of slots. A mask is many times faster than sorting."""
    values = np.concatenate([np.empty(0, np.int32), *arrays])
    is_present = np.zeros(values.max(initial=0) + 1, np.bool_)
    is_present[values] = True
    return int(np.count_nonzero(is_present))


def runs(numbers: Ints) -> list[tuple[int, int, int]]:
    """Return (start index, first value, length) for each run of consecutive numbers."""
    edges = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
    return [(a, int(numbers[a]), b - a) for a, b in pairwise(edges) if a < b]


def window_hashes(values: NDArray[Any], window: int, seed: int = 0) -> NDArray[np.uint64]:
    """Return the hash of each sliding window: item `i` covers `values[i : i + window]`."""
    count = max(0, len(values) - window + 1)
    wide, hashes = values.astype(np.uint64), np.full(count, seed, np.uint64)
    for offset in range(window):
        hashes = hashes * MIXER + wide[offset : offset + count]
    return hashes
