"""The array type that tokens, positions and slots travel in."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]


def common_prefix(a: Ints, b: Ints) -> int:
    """How many leading elements `a` and `b` share."""
    length = min(len(a), len(b))
    if not length:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def runs(numbers: Ints) -> list[tuple[int, int, int]]:
    """Each run of consecutive numbers: where it begins, its first number, and its length."""
    edges = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
    return [(a, int(numbers[a]), b - a) for a, b in pairwise(edges) if a < b]
