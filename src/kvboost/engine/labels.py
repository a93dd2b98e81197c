"""The kind of each token of a prompt."""

from itertools import pairwise

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import Prefix
from kvboost.results import Span, TokenKind
from kvboost.reuse import Repair

_KINDS = list(TokenKind)


class Labels:
    def __init__(self, length: int, prefix: Prefix, repair: Repair | None) -> None:
        self._codes = np.full(length, _KINDS.index(TokenKind.NEW))
        self.mark(slice(len(prefix)), TokenKind.MOVED)
        self.mark(slice(prefix.exact), TokenKind.EXACT)
        if repair:
            self.mark(repair.plan.found, TokenKind.REPAIRED)
            self.mark(repair.plan.targets, TokenKind.MOVED)
            self.mark(repair.certain(), TokenKind.REPAIRED)

    def mark(self, positions: Ints | slice, kind: TokenKind) -> None:
        self._codes[positions] = _KINDS.index(kind)

    def of(self, *kinds: TokenKind) -> Ints:
        """The positions of these kinds, ascending."""
        return np.flatnonzero(np.isin(self._codes, [_KINDS.index(kind) for kind in kinds]))

    def spans(self) -> tuple[Span, ...]:
        edges = [0, *(np.flatnonzero(np.diff(self._codes)) + 1).tolist(), len(self._codes)]
        return tuple(Span(_KINDS[self._codes[a]], a, b) for a, b in pairwise(edges))
