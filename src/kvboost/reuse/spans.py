"""Labels each token of a prompt as exact, moved, repaired or new."""

from itertools import pairwise

import numpy as np

from kvboost.cache.index import Prefix
from kvboost.results import Span, TokenKind
from kvboost.reuse.repair import Repair

KINDS = TokenKind.EXACT, TokenKind.MOVED, TokenKind.REPAIRED, TokenKind.NEW
EXACT, MOVED, REPAIRED, NEW = range(len(KINDS))


def prompt_spans(length: int, prefix: Prefix, repair: Repair | None) -> tuple[Span, ...]:
    """Return a prompt of `length` tokens as runs of one kind each."""
    kinds = np.full(length, NEW)
    kinds[: len(prefix)] = MOVED  # approximate KV that is used in place counts as moved
    kinds[: prefix.num_exact] = EXACT
    if repair:
        kinds[repair.plan.found] = REPAIRED
        kinds[repair.plan.targets] = MOVED
        kinds[repair.repaired] = REPAIRED
    edges = [0, *(np.flatnonzero(np.diff(kinds)) + 1).tolist(), length]
    return tuple(Span(KINDS[kinds[start]], start, end) for start, end in pairwise(edges))
