"""Paging for a KV pool that is offloaded from the compute device.

The device holds copies of only some slots. The beginning of each running sequence is resident
there, and each layer fetches the rest one page at a time. Decoding scans all of a sequence's KV in
order, so no other choice of resident slots would miss less often.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels import BLOCK, Layout, Part
from kvboost.kernels.spill import page_out

# A page takes the budget divided by this, once at its source and once at its destination.
PAGE_DIVISOR = 16
MAX_PART_TOKENS = 16 * BLOCK  # the reference kernels hold all of a part's scores at once


def min_kv_budget(token_bytes: int, layers: int) -> int:
    """Return the smallest `kv_budget`, in bytes, that holds one resident block and a page."""
    page = BLOCK * token_bytes // layers
    return max(
        BLOCK * token_bytes + 2 * page, -(-BLOCK * token_bytes * PAGE_DIVISOR // (PAGE_DIVISOR - 2))
    )


class Pager:
    """Keeps copies of some of an offloaded pool's slots on the compute device.

    Writes go through to the pool, so a resident copy can be dropped at any time.
    """

    def __init__(self, kv: Tensor, budget: int, device: torch.device) -> None:
        self._kv, self._file_backed = kv, device.type == "cpu"
        token_bytes = kv[:, :, :, 0].numel() * kv.itemsize
        # A page holds the KV of one layer.
        self.page_tokens = max(BLOCK, budget // PAGE_DIVISOR // (token_bytes // len(kv)))
        count = min(
            kv.shape[3], (budget - 2 * self.page_tokens * token_bytes // len(kv)) // token_bytes
        )
        self.resident = kv.new_empty((*kv.shape[:3], count, kv.shape[4]), device=device)
        # These map a pool slot to the index of its resident copy, and back. -1 means none.
        self._resident_index = np.full(kv.shape[3], -1, np.int32)
        self._pool_slot = np.full(count, -1, np.int32)

    def invalidate(self, slots: Ints) -> None:
        """Drop the resident copies of slots whose KV changes outside a forward pass."""
        indices = self._resident_index[slots]
        self._pool_slot[indices[indices >= 0]] = self._resident_index[slots] = -1

    def release_pages(self, layer: int | None = None) -> None:
        """Drop one layer of a file-backed pool from RAM, or all layers if `layer` is None."""
        if self._file_backed:
            page_out(self._kv if layer is None else self._kv[layer])

    def plan(self, layout: Layout) -> "Paging":
        """Make as long a prefix of each sequence resident as fits, and return the pass's paging."""
        tables = [segment.visible for segment in layout.segments]

        def prefix_slots(length: int) -> Ints:
            return np.unique(np.concatenate([table[:length] for table in tables]))

        longest = max(map(len, tables))
        lengths = range(0, longest + BLOCK, BLOCK)
        num_fitting = bisect_right(
            lengths, len(self._pool_slot), key=lambda n: len(prefix_slots(n))
        )
        resident_length = lengths[num_fitting - 1]
        self._make_resident(prefix_slots(resident_length))
        return Paging(self, self._kv, self._resident_index, resident_length)

    def _make_resident(self, slots: Ints) -> None:
        """Copy the missing `slots` to the device, using empty entries before evicting others."""
        missing, needed = slots[self._resident_index[slots] < 0], np.isin(self._pool_slot, slots)
        unneeded = np.flatnonzero(~needed)
        indices = np.sort(
            unneeded[np.argsort(self._pool_slot[unneeded] >= 0, kind="stable")[: len(missing)]]
        )
        evicted = self._pool_slot[indices]
        self.invalidate(evicted[evicted >= 0])
        for start in range(0, len(missing), self.page_tokens):
            sources, targets = (
                torch.tensor(x[start : start + self.page_tokens]).long() for x in (missing, indices)
            )
            for layer, resident in enumerate(self.resident):
                resident[:, :, targets] = self._kv[layer][:, :, sources].to(resident.device)
                self.release_pages(layer)
        self._resident_index[missing], self._pool_slot[indices] = indices, missing


@dataclass
class Paging:
    """The paging of one forward pass.

    The first `resident_length` entries of each slot table are resident on the device.
    """

    pager: Pager
    kv: Tensor
    resident_index: Ints
    resident_length: int
    _pages: dict[Layout, list[tuple[Layout, range, Ints]]] = field(default_factory=dict)
    _groups: dict[Layout, list[tuple[slice, Layout]]] = field(default_factory=dict)

    def groups(self, layout: Layout) -> list[tuple[slice, Layout]]:
        """Split the rows into groups, so that a page holds a block of each sequence in a group."""
        if layout not in self._groups:
            starts = [0, *layout.row_ends[:-1]][:: self.pager.page_tokens // BLOCK]
            self._groups[layout] = layout.cut(starts)
        return self._groups[layout]

    def write(self, k: Tensor, v: Tensor, layer: int, layout: Layout) -> None:
        """Write one layer's new KV to the pool, and to the resident copies of its slots."""
        slots, rows = layout.table[layout.base + layout.index], torch.cat([k, v]).to(self.kv.dtype)
        self.kv[layer][:, :, torch.tensor(slots).long()] = rows.cpu()
        copied = np.flatnonzero(self.resident_index[slots] >= 0)
        indices = torch.tensor(self.resident_index[slots[copied]]).long()
        self.pager.resident[layer][:, :, indices] = rows[:, :, copied]
        self.pager.release_pages(layer)

    def parts(self, layer: int, layout: Layout) -> Iterator[Part]:
        """Yield one layer's KV in parts: first the resident ones, then one page at a time."""
        if layout not in self._pages:
            self._pages[layout] = list(self._split_into_parts(layout))
        for part_layout, span, slots in self._pages[layout]:
            if span.start < self.resident_length:
                yield Part(self.pager.resident[layer], part_layout, span)
                continue
            # NumPy gathers several times faster than PyTorch.
            layer_bytes = self.kv[layer].view(torch.uint8).numpy()
            page = torch.from_numpy(layer_bytes.take(slots, 2)).view(self.kv.dtype)
            self.pager.release_pages(layer)
            yield Part(page.to(self.pager.resident.device), part_layout, span)

    def _split_into_parts(self, layout: Layout) -> Iterator[tuple[Layout, range, Ints]]:
        """Yield each part's layout, its span of the slot tables, and its slots in the pool.

        The layout points into the resident copies for a resident part, and into the page otherwise.
        """
        tables = [segment.visible for segment in layout.segments]
        longest, start = max(map(len, tables)), 0
        while start < longest:
            num_active = sum(len(table) > start for table in tables)
            end = start + min(
                MAX_PART_TOKENS, self.pager.page_tokens // num_active // BLOCK * BLOCK
            )
            if start < self.resident_length:
                end = min(self.resident_length, start + MAX_PART_TOKENS)
            pieces = [table[start:end] for table in tables]
            slots, part_tables = np.unique(np.concatenate(pieces)), []
            for segment, piece in zip(layout.segments, pieces, strict=True):
                part_tables.append(table := np.zeros_like(segment.table))
                indices = (
                    self.resident_index[piece]
                    if start < self.resident_length
                    else np.searchsorted(slots, piece)
                )
                table[start : start + len(piece)] = indices
            yield layout.over(part_tables), range(start, end), slots
            start = end
