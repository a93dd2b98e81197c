"""Chunk boundaries. They decide what is evicted together, and never what matches."""

from collections.abc import Callable
from dataclasses import dataclass

from kvboost.arrays import Ints
from kvboost.options import ChunkStrategy

MIN_SPLIT_TOKENS = 8  # two texts must share this many tokens of a chunk for it to be split


@dataclass(frozen=True)
class Chunker:
    """Cuts text into chunks according to `chunk_size` and `chunk_strategy`."""

    size: int
    strategy: ChunkStrategy = ChunkStrategy.FIXED
    ends_sentence: Callable[[Ints, int], bool] = lambda tokens, end: False

    def cut(self, tokens: Ints, start: int, after: int) -> tuple[int, bool]:
        """Return the end of the chunk that begins at `start`, and whether the chunk is partial.

        The end lies beyond `after`. A chunk is partial if the text ends before the chunk is full.
        """
        if self.strategy is ChunkStrategy.DOCUMENT:
            return len(tokens), False
        semantic = self.strategy is ChunkStrategy.SEMANTIC
        full_end = start + self.size if semantic else (after // self.size + 1) * self.size
        if full_end > len(tokens):
            return len(tokens), True
        ends = range(full_end, max(after, start + self.size // 2), -1) if semantic else ()
        return next((end for end in ends if self.ends_sentence(tokens, end)), full_end), False

    def splits(self, shared: int) -> bool:
        """Return whether to split a cached chunk where a text diverges after `shared` tokens."""
        return self.strategy is ChunkStrategy.ADAPTIVE and shared >= MIN_SPLIT_TOKENS
