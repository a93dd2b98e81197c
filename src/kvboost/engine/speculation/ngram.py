"""Guesses how a text goes on, from where it has already said the same."""

import numpy as np

from kvboost.arrays import Ints

LONGEST = 16  # tokens of agreement that are worth telling apart


def look_up(tokens: Ints, count: int) -> tuple[Ints, int]:
    """What followed the longest earlier occurrence of the text's end, and how long that is."""
    ends, agreed = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return tokens[:0], 0
    while agreed < min(LONGEST, len(tokens)):
        longer = ends[(ends >= agreed) & (tokens[ends - agreed] == tokens[-1 - agreed])]
        if not len(longer):
            break
        ends, agreed = longer, agreed + 1
    return np.resize(tokens[ends[-1] + 1 :][:count], count), agreed  # a loop goes round again
