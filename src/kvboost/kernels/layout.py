"""Attention metadata: where in the KV pool the rows of one forward pass write and read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels.devices import InputBuffers, indices, upload
from kvboost.step import Segment, StateRows


class PassShape(NamedTuple):
    """The sizes that decide which GPU kernels a forward pass launches, and on what grids."""

    rows: int
    sequences: int
    scored_queries: int = 0


class PackedLayout(NamedTuple):
    """A `Layout` for the Triton kernels, as int32 views of one upload, padded to a `PassShape`.

    Each view's offset depends only on that shape. A sequence of padding has no rows.
    """

    row_starts: Tensor  # [sequences + 1]
    score_starts: Tensor  # [sequences + 1]: among the scored queries
    score_width: Tensor  # [1]: the last size of `attention_scores`
    table_starts: Tensor  # [sequences]
    state_sources: Tensor  # [sequences]
    state_targets: Tensor  # [rows]
    entries: Tensor  # [rows]: `Layout.index`
    written: Tensor  # [rows]: the slot that gets each row's KV, or -1 for a row of padding
    table: Tensor


class Layout:
    """The attention metadata of one forward pass, validated once and shared by every layer.

    `table` is the slot tables of all segments, end to end. For each row, `base` is where its
    sequence starts in `table`, `index` is its entry in that sequence's table, and `score_index` is
    its row in `attention_scores`, or -1 if it is not a scored query.

    `attention_scores` is [scored queries, kv heads, longest table]. Attention adds to it the
    squared weight that each head of a scored query gives to each entry of its table. Where layers
    differ in their KV heads, `kv_heads` is the most that any has.

    With `buffers`, the arrays that the C and Triton kernels read are copied into those when a
    kernel first asks, so the layout is valid only until another one uses the same buffers.
    `attention_scores` is an output that callers keep, so it is never in a buffer.

    A CUDA graph gives the `shape` that it was captured for, and the memory for the scores.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        kv_heads: int,
        device: torch.device,
        buffers: InputBuffers | None = None,
        shape: PassShape | None = None,
        score_memory: Tensor | None = None,
    ) -> None:
        self.segments = segments
        self.device, self._buffers = device, buffers
        sizes = [len(segment.index) for segment in segments]
        self.rows = sum(sizes)
        self.row_ends = list(accumulate(sizes))
        self.score_ends = list(accumulate(segment.scored_queries for segment in segments))
        longest = max(
            (len(segment.table) for segment in segments if segment.scored_queries), default=0
        )
        self.shape = shape or PassShape(self.rows, len(segments), self.score_ends[-1])
        size = self.score_ends[-1], kv_heads, longest
        self.attention_scores = (
            torch.zeros(size, dtype=torch.float32, device=device)
            if score_memory is None
            else score_memory[: prod(size)].view(size).zero_()
        )

        self.table = np.concatenate([segment.table for segment in segments], dtype=np.int32)
        self.index = np.concatenate([segment.index for segment in segments], dtype=np.int32)
        starts = [0, *accumulate(len(segment.table) for segment in segments[:-1])]
        self.base = np.array(starts, np.int32).repeat(sizes)
        self.score_index = np.full(self.rows, -1, np.int32)
        for segment, row_end, end in zip(segments, self.row_ends, self.score_ends, strict=True):
            if count := segment.scored_queries:
                self.score_index[row_end - count : row_end] = np.arange(end - count, end)
        if self.table.min() < 0:
            raise ValueError(f"slot {self.table.min()} is negative")
        self.highest_slot = int(self.table.max())

    def scores_of(self, number: int) -> Tensor:  # [scored queries, kv heads, table]
        """Return one segment's part of `attention_scores`, as a view."""
        segment, end = self.segments[number], self.score_ends[number]
        return self.attention_scores[end - segment.scored_queries : end, :, : len(segment.table)]

    def over(self, tables: Sequence[Ints]) -> "Layout":
        """Return a layout of the same rows over other slot tables."""
        pairs = zip(self.segments, tables, strict=True)
        return self._sharing_scores([replace(segment, table=table) for segment, table in pairs], 0)

    def cut(self, starts: Sequence[int]) -> list[tuple[slice, "Layout"]]:
        """Split the rows at `starts`, and return the rows and the layout of each piece."""
        pieces = []
        for start, stop in pairwise([*starts, self.rows]):
            segments = []
            for segment, end in zip(self.segments, self.row_ends, strict=True):
                first = end - len(segment.index)
                if (low := max(first, start)) < (high := min(end, stop)):
                    index = segment.index[low - first : high - first]
                    scored_queries = int((self.score_index[low:high] >= 0).sum())
                    state = segment.state and _cut_state(segment.state, low - first, high - first)
                    segments.append(Segment(segment.table, index, scored_queries, state))
            first_score = int((self.score_index[:start] >= 0).sum())
            pieces.append((slice(start, stop), self._sharing_scores(segments, first_score)))
        return pieces

    def _sharing_scores(self, segments: Sequence[Segment], first_score: int) -> "Layout":
        """Return a layout that adds to this one's `attention_scores`, from `first_score` on."""
        layout = Layout(segments, self.attention_scores.shape[1], self.device)
        layout.attention_scores = self.attention_scores[
            first_score : first_score + layout.score_ends[-1]
        ]
        return layout

    @cached_property
    def addresses(self) -> list[int]:
        """The addresses of `table`, `base`, `index` and `score_index`, for the C kernels."""
        arrays = {
            "table": self.table,
            "base": self.base,
            "index": self.index,
            "score_index": self.score_index,
        }
        if self._buffers is None:
            return [torch.from_numpy(array).data_ptr() for array in arrays.values()]
        return [self._upload(name, array).data_ptr() for name, array in arrays.items()]

    @cached_property
    def state_rows(self) -> tuple[Ints, Ints]:
        """Each segment's first row, end and source state, and then each row's target state."""
        states = [segment.state for segment in self.segments if segment.state]
        if len(states) < len(self.segments):
            raise ValueError("a recurrent layer needs the state of every sequence")
        sources = [state.source for state in states]
        sequences = np.stack([[0, *self.row_ends[:-1]], self.row_ends, sources], 1, dtype=np.int32)
        return sequences, np.concatenate([state.targets for state in states], dtype=np.int32)

    @cached_property
    def highest_state(self) -> int:
        sequences, targets = self.state_rows
        return int(max(sequences[:, 2].max(), targets.max()))

    @cached_property
    def state_fields(self) -> tuple[int, int, int]:
        """The addresses of `state_rows`, and the number of sequences, for the C kernels."""
        sequences, targets = (torch.from_numpy(x).data_ptr() for x in self.state_rows)
        return sequences, targets, len(self.segments)

    @cached_property
    def on_device(self) -> list[tuple[Tensor, Tensor]]:
        """Each segment's index and the visible part of its table, for the reference kernels."""
        device = self.device
        pad = _padded_table if device.type == "mps" else np.asarray
        return [(indices(x.index, device), indices(pad(x.visible), device)) for x in self.segments]

    @cached_property
    def written(self) -> Tensor:
        """The slot to which each row writes its KV: [rows]."""
        return self._upload("written", self.table[self.base + self.index], np.int64)

    @cached_property
    def packed(self) -> PackedLayout:
        (rows, sequences, _), segments = self.shape, self.segments
        has_states = all(segment.state for segment in segments)
        sources, targets = (
            (self.state_rows[0][:, 2], self.state_rows[1]) if has_states else ([], [])
        )
        fields: list[tuple[Any, int, int]] = [  # the values, their padded size, and the padding
            ([0, *self.row_ends], sequences + 1, self.rows),
            ([0, *self.score_ends], sequences + 1, self.score_ends[-1]),
            (self.attention_scores.shape[2:], 1, 0),
            (self.base[[0, *self.row_ends[:-1]]], sequences, 0),
            (sources, sequences, -1),
            (targets, rows, -1),
            (self.index, rows, 0),
            (self.table[self.base + self.index], rows, -1),
            (self.table, len(self.table), 0),
        ]
        # Each view starts at a multiple of 16 bytes, since Triton specializes on that alignment.
        sizes = [size + -size % 4 for _, size, _ in fields]
        array = np.array([padding for _, _, padding in fields], np.int32).repeat(sizes)
        for (values, _, _), start in zip(fields, accumulate(sizes, initial=0), strict=False):
            array[start : start + len(values)] = values
        return PackedLayout(*self._upload("packed", array).split(sizes))

    def _upload(self, name: str, values: ArrayLike, dtype: Any = np.int32) -> Tensor:
        if self._buffers is None:
            return upload(values, self.device, dtype)
        return self._buffers.fill(name, values, dtype)


def _padded_table(table: Ints) -> Ints:
    """Repeat the last slot, up to one of four lengths in each power of two. The mask hides it.

    MPS compiles and keeps a graph for each shape that it sees (pytorch#181213).
    """
    step = max(128, 1 << max(0, len(table).bit_length() - 3))
    return np.pad(table, (0, -len(table) % step), "edge")


def _cut_state(state: StateRows, start: int, stop: int) -> StateRows:
    """Return the states of some rows. Across a cut, the state waits in the next target's slot."""

    def next_target(row: int) -> int:
        return next((int(target) for target in state.targets[row:] if target >= 0), -1)

    targets = np.append(state.targets[start : stop - 1], next_target(stop - 1))
    return StateRows(next_target(start - 1) if start else state.source, targets)
