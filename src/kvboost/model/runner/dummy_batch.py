"""Made-up batches, with which a GPU is warmed up, timed and captured."""

from itertools import pairwise

import numpy as np

from kvboost.cache.pool import KVPool
from kvboost.kernels.layout import PassShape
from kvboost.step import Rows, Segment, StateRows


def dummy_batch(
    shape: PassShape, pool: KVPool, vocab_size: int, positions: int, seed: int = 0
) -> list[Rows]:
    """Return prefills of random tokens, at random positions below `positions`.

    Each sequence wants the logits of its last row, and the first is the one that is scored. Slots
    are used twice if the pool has too few.
    """
    random, batch = np.random.default_rng(seed), []
    slots = (np.arange(shape.rows) + random.integers(pool.num_slots)) % pool.num_slots
    ends = np.linspace(0, shape.rows, shape.sequences + 1).astype(int).tolist()
    for number, (start, end) in enumerate(pairwise(ends)):
        index, state = np.arange(end - start), None
        if pool.num_states:
            state = StateRows(-1, np.full(len(index), -1))
        scored_queries = 0 if number else min(shape.scored_queries, len(index))
        segment = Segment(slots[start:end], index, scored_queries, state)
        tokens, places = (random.integers(x, size=len(index)) for x in (vocab_size, positions))
        batch.append(Rows(tokens, places, segment, 1))
    return batch
