"""Remembers which text has left the pool, and why, so that a miss can be explained."""

from collections import Counter, OrderedDict

from kvboost.arrays import Ints
from kvboost.cache.index import COPY, Chunk, Namespace
from kvboost.cache.index.anchors import WINDOW
from kvboost.results import MissReason

SAMPLE_STRIDE = 16  # tokens between the windows of a chunk that are remembered
MAX_SAMPLES = 1 << 16  # which covers the last million tokens


class Departures:
    """Holds hashes of windows of tokens, and no text."""

    def __init__(self) -> None:
        self._reasons: OrderedDict[int, MissReason] = OrderedDict()

    def add(self, chunk: Chunk, reason: MissReason) -> None:
        if (chunk.movable == COPY).any():  # the original may still be cached
            return
        for start in range(0, len(chunk.tokens) - WINDOW + 1, SAMPLE_STRIDE):
            key = hash((chunk.namespace, chunk.tokens[start : start + WINDOW].tobytes()))
            self._reasons.pop(key, None)
            self._reasons[key] = reason
        while len(self._reasons) > MAX_SAMPLES:
            self._reasons.popitem(last=False)

    def tokens_by_reason(
        self, namespace: Namespace, tokens: Ints, positions: Ints
    ) -> Counter[MissReason]:
        """Estimate how many of a prompt's tokens at `positions` were once cached."""
        data, size = tokens.astype("=i4").tobytes(), 4 * WINDOW
        starts = (4 * positions).tolist() if self._reasons else ()
        windows = {hash((namespace, data[at : at + size])) for at in starts}
        counts = Counter(filter(None, map(self._reasons.get, windows)))
        return Counter({reason: SAMPLE_STRIDE * count for reason, count in counts.items()})
