"""CUDA graphs of the forward pass, for decoding and for short prefills.

Launching a small pass from Python takes longer than running it. A graph holds all of its launches,
for one `PassShape`. A batch is padded to the smallest shape that fits it, and written into buffers
whose addresses the graph has recorded.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvboost.cache.pool import KVPool
from kvboost.kernels import Layout
from kvboost.kernels.capture import GraphRecorder, collector_paused
from kvboost.kernels.devices import InputBuffers, seconds_of
from kvboost.kernels.layout import PassShape
from kvboost.model.runner.dummy_batch import dummy_batch, write_dummy_context
from kvboost.model.runner.forward_batch import ForwardBatch, Padding
from kvboost.step import Rows

MAX_SEQUENCES = MAX_SCORED_QUERIES = 64
LOGITS_PER_SEQUENCE = 2  # on average, which leaves room for draft tokens
DECODE_ROWS = 1, 2, 4, 8, 16, 32, 64, 128
PREFILL_ROWS = 16, 32, 64, 96, 128, 192, 256, 384, 512
MAX_ROWS = PREFILL_ROWS[-1]
MEMORY_BOUND_ROWS = 128  # up to which padding costs almost nothing
MAX_TABLE_ENTRIES, MAX_SCORES = 1 << 21, 1 << 23  # 8 and 32 MiB
LAYOUT_FIELDS = 1 << 12  # more than a `PackedLayout` has besides its table
CHECKED_CONTEXT = 600  # tokens, which are enough for attention to split them
TOLERANCE = 0.01  # of the largest value. The same launches should give the same bits

Forward = Callable[[Sequence[Rows], ForwardBatch, KVPool], Tensor]


class GraphMismatch(Exception):
    """A replay gave another result than the eager pass."""


class _Seconds(NamedTuple):
    replayed: float
    eager: float


class CudaGraphs:
    """The graphs of one model over one pool, for rows at positions below `positions`."""

    def __init__(self, pool: KVPool, vocab_size: int, positions: int) -> None:
        self._pool, self._vocab_size, self._positions = pool, vocab_size, positions
        self._context = min(CHECKED_CONTEXT, pool.num_slots // 2)
        self._recorder = GraphRecorder(pool.device)
        self._graphs: dict[PassShape, Any] = {}
        self._buffers = InputBuffers(pool.device)
        self._buffers.reserve("packed", MAX_TABLE_ENTRIES, np.int32)
        for name in ("token_ids", "positions", "logit_indices"):
            self._buffers.reserve(name, MAX_ROWS, np.int64)
        # The graphs share one memory pool, so each one's outputs must lie outside it.
        floats = partial(torch.empty, dtype=torch.float32, device=pool.device)
        self._logits = floats(LOGITS_PER_SEQUENCE * MAX_SEQUENCES, vocab_size)
        self._scores = floats(MAX_SCORES)

    def __len__(self) -> int:
        return len(self._graphs)

    @collector_paused()
    def capture(self, forward: Forward, scores: bool) -> None:
        """Capture every shape that pays, and with `scores` those of a scoring pass too.

        Raises `GraphMismatch`, or whatever a failed capture raises.
        """
        write_dummy_context(self._pool, self._context)
        most_rows = self._pool.num_slots - self._context
        for rows in (rows for rows in DECODE_ROWS if rows <= most_rows):
            self._add_graph(forward, PassShape(rows, min(rows, MAX_SEQUENCES)))
        smaller = _Seconds(0, 0)
        for rows in (rows for rows in PREFILL_ROWS if rows <= most_rows):
            shape = PassShape(rows, max(1, min(rows // 4, MAX_SEQUENCES)))
            seconds = self._add_graph(forward, shape)
            # A batch just over the previous shape must still be faster when it is padded to this.
            if rows > MEMORY_BOUND_ROWS and seconds.replayed >= smaller.eager:
                del self._graphs[shape]
                break
            smaller = seconds
            if scores:
                self._add_graph(forward, shape._replace(scored_queries=MAX_SCORED_QUERIES))
        self._graphs = dict(sorted(self._graphs.items()))

    def replay(self, batch: Sequence[Rows], pool: KVPool) -> tuple[Tensor, Layout] | None:
        """Launch a pass as a graph, and return its logits and its layout, or None if none fits.

        Both are valid until the next replay.
        """
        shape = self._shape_for(batch) if pool is self._pool else None
        return shape and self._replay(shape, batch)

    def _shape_for(self, batch: Sequence[Rows]) -> PassShape | None:
        segments = [rows.segment for rows in batch]
        scored = sum(segment.scored_queries for segment in segments)
        longest = max(len(x.table) if x.scored_queries else 0 for x in segments)
        if (
            any(x.adapter or x.rope_length for x in batch)
            or max(x.positions.max() for x in batch) >= self._positions
            or sum(len(x.table) for x in segments) > MAX_TABLE_ENTRIES - LAYOUT_FIELDS
            or scored > MAX_SCORED_QUERIES
            or scored * self._pool.spec.kv_heads * longest > MAX_SCORES
        ):
            return None
        rows, logit_rows = sum(len(x.index) for x in segments), sum(x.logit_rows for x in batch)
        fitting = (
            shape
            for shape in self._graphs
            if rows <= shape.rows
            and len(batch) <= shape.sequences
            and logit_rows <= _logit_rows(shape)
            and bool(scored) == bool(shape.scored_queries)
        )
        return next(fitting, None)

    def _fill(self, shape: PassShape, batch: Sequence[Rows]) -> ForwardBatch:
        padding = Padding(shape, _logit_rows(shape), self._scores if shape.scored_queries else None)
        inputs = ForwardBatch.fill(self._buffers, batch, self._pool.spec.kv_heads, padding)
        _ = inputs.layout.packed  # a replay runs no Python that would upload it
        return inputs

    def _replay(self, shape: PassShape, batch: Sequence[Rows]) -> tuple[Tensor, Layout]:
        inputs = self._fill(shape, batch)
        self._graphs[shape].replay()
        return self._logits[: len(inputs.host_logit_indices)], inputs.layout

    def _add_graph(self, forward: Forward, shape: PassShape) -> _Seconds:
        """Capture one graph, and compare a replay with the eager pass."""
        dummy = partial(dummy_batch, pool=self._pool, vocab_size=self._vocab_size)
        dummy = partial(dummy, positions=self._positions, context=self._context)

        def run(batch: Sequence[Rows], inputs: ForwardBatch) -> None:
            logits = forward(batch, inputs, self._pool)
            self._logits[: len(logits)] = logits

        batch = dummy(shape)
        graph = self._recorder.record(partial(run, batch, self._fill(shape, batch)))
        self._graphs[shape] = graph

        # Another batch shows whether a value of the first one was recorded in the graph.
        rows, sequences = max(1, shape.rows - 1), max(1, shape.sequences - 1)
        batch = dummy(PassShape(rows, sequences, shape.scored_queries), seed=shape.rows)
        outputs, seconds = [], []
        for is_replay in (True, False):
            inputs = self._fill(shape, batch)
            work = graph.replay if is_replay else partial(run, batch, inputs)
            seconds.append(seconds_of(work, self._pool.device))
            results = self._logits[: len(batch)], inputs.layout.attention_scores
            outputs.append([x.clone() for x in results])
        if not all(map(_agree, *outputs)):
            raise GraphMismatch(f"a replay of {shape.rows} rows differs from the eager pass")
        return _Seconds(*seconds)


def _logit_rows(shape: PassShape) -> int:
    return min(shape.rows, LOGITS_PER_SEQUENCE * shape.sequences)


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    if not eager.numel():
        return True
    return bool((replayed - eager).abs().max() <= TOLERANCE * eager.abs().max())
