"""Where the rows of one step stand in the pool."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels.devices import indices, upload
from kvboost.step import Segment


class Layout:
    """The segments of a step, checked once and shared by every layer.

    Attention adds to `mass` the square of the weight that each head of a watched row gave each
    place of its table.
    """

    def __init__(self, segments: Sequence[Segment], kv_heads: int, device: torch.device) -> None:
        self.segments = segments
        self.device = device
        self._uploaded: dict[int, list[Tensor]] = {}
        sizes = [len(segment.index) for segment in segments]
        self.rows = sum(sizes)
        self.row_ends = list(accumulate(sizes))
        self.line_ends = list(accumulate(segment.scored_queries for segment in segments))
        longest = max((len(each.table) for each in segments if each.scored_queries), default=0)
        self.mass = torch.zeros(
            self.line_ends[-1], kv_heads, longest, dtype=torch.float32, device=device
        )

        self.table = np.concatenate([segment.table for segment in segments], dtype=np.int32)
        self.index = np.concatenate([segment.index for segment in segments], dtype=np.int32)
        starts = np.cumsum([0] + [len(segment.table) for segment in segments[:-1]])
        self.base = np.repeat(starts, sizes).astype(np.int32)
        self.watch = np.full(self.rows, -1, np.int32)
        for segment, row, line in zip(segments, self.row_ends, self.line_ends, strict=True):
            self.watch[row - segment.scored_queries : row] = np.arange(
                line - segment.scored_queries, line
            )
        if self.table.min() < 0:
            raise ValueError(f"slot {self.table.min()} is negative")
        self.highest_slot = int(self.table.max())

    def mass_of(self, number: int) -> Tensor:  # [watched rows, kv heads, table]
        """The part of `mass` that belongs to one segment, as a view."""
        segment, end = self.segments[number], self.line_ends[number]
        return self.mass[end - segment.scored_queries : end, :, : len(segment.table)]

    def over(self, tables: Sequence[Ints]) -> "Layout":
        """The same rows, with their KV in other slots."""
        pairs = zip(self.segments, tables, strict=True)
        return self._sharing([replace(each, table=table) for each, table in pairs], 0)

    def cut(self, starts: Sequence[int]) -> list[tuple[slice, "Layout"]]:
        """The rows in runs, which begin at `starts`."""
        runs = []
        for start, stop in pairwise([*starts, self.rows]):
            own = []
            for segment, end in zip(self.segments, self.row_ends, strict=True):
                first = end - len(segment.index)
                if (low := max(first, start)) < (high := min(end, stop)):
                    index, scored_queries = (
                        segment.index[low - first : high - first],
                        self.watch[low:high],
                    )
                    own.append(Segment(segment.table, index, int((scored_queries >= 0).sum())))
            line = int((self.watch[:start] >= 0).sum())
            runs.append((slice(start, stop), self._sharing(own, line)))
        return runs

    def _sharing(self, segments: Sequence[Segment], line: int) -> "Layout":
        """It adds to this one's `mass`, from that line on."""
        layout = Layout(segments, self.mass.shape[1], self.device)
        layout.mass = self.mass[line : line + layout.line_ends[-1]]
        return layout

    @cached_property
    def addresses(self) -> list[int]:
        """Of `table`, `base`, `index` and `watch`, for the native kernel."""
        arrays = self.table, self.base, self.index, self.watch
        return [torch.from_numpy(each).data_ptr() for each in arrays]

    @cached_property
    def on_device(self) -> list[tuple[Tensor, Tensor]]:
        """Each segment's index, and as much of its table as its rows see."""
        device = self.device
        return [(indices(x.index, device), indices(x.visible, device)) for x in self.segments]

    @cached_property
    def written(self) -> Tensor:
        """Each row's own slot."""
        return indices(self.table[self.base + self.index], self.device)

    def for_triton(self, tile: int) -> list[Tensor]:
        """`table`, `base`, `index`, the watched rows, and each tile's first row and count."""
        if tile not in self._uploaded:
            spans = zip([0, *self.row_ends], self.row_ends, strict=False)
            tiles = [
                (at, min(tile, end - at)) for start, end in spans for at in range(start, end, tile)
            ]
            arrays = self.table, self.base, self.index, np.flatnonzero(self.watch >= 0), tiles
            self._uploaded[tile] = [upload(each, self.device, np.int32) for each in arrays]
        return self._uploaded[tile]
