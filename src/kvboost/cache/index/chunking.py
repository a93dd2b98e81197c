"""Where text is cut into chunks. That decides what is evicted together, never what matches."""

from collections.abc import Callable
from dataclasses import dataclass

from kvboost.arrays import Ints
from kvboost.options import ChunkStrategy

LEAST_SPLIT = 8  # tokens that two texts share before their fork is worth a chunk


@dataclass(frozen=True)
class Chunker:
    size: int
    strategy: ChunkStrategy = ChunkStrategy.FIXED
    ends_sentence: Callable[[Ints, int], bool] = lambda tokens, end: False

    def cut(self, tokens: Ints, start: int, after: int) -> tuple[int, bool]:
        """Where the chunk from `start` ends, beyond `after`; and whether it is partial."""
        if self.strategy is ChunkStrategy.DOCUMENT:
            return len(tokens), False
        semantic = self.strategy is ChunkStrategy.SEMANTIC
        full = start + self.size if semantic else (after // self.size + 1) * self.size
        if full > len(tokens):
            return len(tokens), True
        ends = range(full, max(after, start + self.size // 2), -1) if semantic else ()
        return next((end for end in ends if self.ends_sentence(tokens, end)), full), False

    def splits(self, shared: int) -> bool:
        """Whether a stored chunk is cut in two where a text parts from it, `shared` tokens in."""
        return self.strategy is ChunkStrategy.ADAPTIVE and shared >= LEAST_SPLIT
