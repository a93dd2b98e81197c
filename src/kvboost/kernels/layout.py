"""Attention metadata: where in the KV pool the rows of one forward pass write and read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels.devices import InputBuffers, indices, upload
from kvboost.step import Segment, StateRows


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
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        kv_heads: int,
        device: torch.device,
        buffers: InputBuffers | None = None,
    ) -> None:
        self.segments = segments
        self.device, self._buffers = device, buffers
        self._uploaded: dict[int, list[Tensor]] = {}
        sizes = [len(segment.index) for segment in segments]
        self.rows = sum(sizes)
        self.row_ends = list(accumulate(sizes))
        self.score_ends = list(accumulate(segment.scored_queries for segment in segments))
        longest = max(
            (len(segment.table) for segment in segments if segment.scored_queries), default=0
        )
        self.attention_scores = torch.zeros(
            self.score_ends[-1], kv_heads, longest, dtype=torch.float32, device=device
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
        return [(indices(x.index, device), indices(x.visible, device)) for x in self.segments]

    @cached_property
    def written(self) -> Tensor:
        """The slot to which each row writes its KV: [rows]."""
        return self._upload("written", self.table[self.base + self.index], np.int64)

    def for_triton(self, tile: int) -> list[Tensor]:
        """Return `table`, `base`, `index`, the scored rows, and each tile's first row and size."""
        if tile not in self._uploaded:
            spans = zip([0, *self.row_ends], self.row_ends, strict=False)
            tiles = [
                (at, min(tile, end - at)) for start, end in spans for at in range(start, end, tile)
            ]
            self._uploaded[tile] = [
                self._upload("table", self.table),
                self._upload("base", self.base),
                self._upload("index", self.index),
                self._upload("scored_rows", np.flatnonzero(self.score_index >= 0)),
                self._upload(f"tiles_of_{tile}", tiles),  # layers may differ in their tile size
            ]
        return self._uploaded[tile]

    def _upload(self, name: str, values: ArrayLike, dtype: Any = np.int32) -> Tensor:
        if self._buffers is None:
            return upload(values, self.device, dtype)
        return self._buffers.fill(name, values, dtype)


def _cut_state(state: StateRows, start: int, stop: int) -> StateRows:
    """Return the states of some rows. Across a cut, the state waits in the next target's slot."""

    def next_target(row: int) -> int:
        return next((int(target) for target in state.targets[row:] if target >= 0), -1)

    targets = np.append(state.targets[start : stop - 1], next_target(stop - 1))
    return StateRows(next_target(start - 1) if start else state.source, targets)
