"""Which chunk goes next."""

from collections import OrderedDict
from collections.abc import Sequence

from kvboost.index.chunks import Chunk


class LeastRecentlyUsed:
    """Copies, which can be made again from their originals, go before all else."""

    def __init__(self) -> None:
        self._copies: OrderedDict[Chunk, None] = OrderedDict()
        self._originals: OrderedDict[Chunk, None] = OrderedDict()

    def add(self, chunk: Chunk, *, is_copy: bool) -> None:
        (self._copies if is_copy else self._originals)[chunk] = None

    def remove(self, chunk: Chunk) -> None:
        del self._queue(chunk)[chunk]

    def touch(self, chunks: Sequence[Chunk]) -> None:
        """A text's end is marked first, so that it goes first and leaves a prefix that is whole."""
        for chunk in reversed(chunks):
            self._queue(chunk).move_to_end(chunk)

    def victim(self) -> Chunk:
        return next(iter(self._copies or self._originals))

    def _queue(self, chunk: Chunk) -> OrderedDict[Chunk, None]:
        return self._copies if chunk in self._copies else self._originals
