"""Dummy batches, for warming up a GPU, timing it and capturing CUDA graphs."""

from itertools import pairwise

import numpy as np

from kvboost.cache.pool import KVPool
from kvboost.kernels.devices import upload
from kvboost.kernels.layout import PassShape
from kvboost.step import Rows, Segment, StateRows


def write_dummy_context(pool: KVPool, tokens: int) -> None:
    """Fill the first slots and the first state slot of an empty pool with random values."""
    random = np.random.default_rng(0)
    for kv in pool.groups:
        values = random.standard_normal((tokens, kv.shape[4]))
        kv[:, :, :, :tokens] = upload(values, kv.device, np.float32)
    for states in pool.states:
        states[0] = upload(
            0.1 * random.standard_normal(states.shape[-1]), states.device, np.float32
        )


def dummy_batch(
    shape: PassShape,
    pool: KVPool,
    vocab_size: int,
    positions: int = 1,
    context: int = 0,
    seed: int = 0,
) -> list[Rows]:
    """Return sequences of random tokens, at random positions below `positions`.

    Each goes on from a random part of the `context` tokens that `write_dummy_context` wrote, and
    wants the logits of its last row. The first is the one that is scored. Slots are used twice if
    the pool has too few.
    """
    random, batch, free = np.random.default_rng(seed), [], pool.num_slots - context
    slots = context + (np.arange(shape.rows) + random.integers(free)) % free
    ends = np.linspace(0, shape.rows, shape.sequences + 1).astype(int).tolist()
    for number, (start, end) in enumerate(pairwise(ends)):
        rows, cached = end - start, int(random.integers(context // 2, context + 1))
        state = StateRows(0 if context else -1, np.full(rows, -1)) if pool.num_states else None
        scored_queries = 0 if number else min(shape.scored_queries, rows)
        table = np.append(np.arange(cached), slots[start:end])
        segment = Segment(table, cached + np.arange(rows), scored_queries, state)
        tokens, places = (random.integers(limit, size=rows) for limit in (vocab_size, positions))
        batch.append(Rows(tokens, places, segment, 1))
    return batch
