"""The n-gram proposer, which continues a text as it went on earlier (prompt lookup decoding)."""

import numpy as np

from kvboost.arrays import Ints

MAX_NGRAM = 16


def propose_ngram(tokens: Ints, count: int) -> tuple[Ints, int]:
    """Find the longest earlier match of the text's end. Return what followed it, and its length."""
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return tokens[:0], 0
    while length < min(MAX_NGRAM, len(tokens)):
        longer = ends[(ends >= length) & (tokens[ends - length] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    # A match near the end means that the text is looping, so the proposal repeats.
    return np.resize(tokens[ends[-1] + 1 :][:count], count), length
