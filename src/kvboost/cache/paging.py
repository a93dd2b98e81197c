"""A pool that lies off the compute device, which holds only copies of some of its slots.

The beginning of each running sequence is hot: it has a copy. The rest is cold, and each layer
fetches it a page at a time. Decoding reads all of it in turn, so no other choice would miss less.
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

PAGE_SHARE = 16  # a page takes one such part of the budget where it lies, and one where it is read
LONGEST_PART = 16 * BLOCK  # places, since the twins hold all of a part's scores at once


def min_kv_budget(token_bytes: int, layers: int) -> int:
    """For one hot block and a page."""
    page = BLOCK * token_bytes // layers
    return max(
        BLOCK * token_bytes + 2 * page, -(-BLOCK * token_bytes * PAGE_SHARE // (PAGE_SHARE - 2))
    )


class Pager:
    """Every write goes to the pool too, so a copy can be dropped at any time."""

    def __init__(self, kv: Tensor, budget: int, device: torch.device) -> None:
        self._kv, self._is_file = kv, device.type == "cpu"
        token = kv[:, :, :, 0].numel() * kv.itemsize
        self.page = max(BLOCK, budget // PAGE_SHARE // (token // len(kv)))  # tokens of one layer
        count = min(kv.shape[3], (budget - 2 * self.page * token // len(kv)) // token)
        self.hot = kv.new_empty((*kv.shape[:3], count, kv.shape[4]), device=device)
        self._place = np.full(kv.shape[3], -1, np.int32)  # of each slot's copy
        self._owner = np.full(count, -1, np.int32)

    def invalidate(self, slots: Ints) -> None:
        """Their KV changes by some other way than a step."""
        places = self._place[slots]
        self._owner[places[places >= 0]] = self._place[slots] = -1

    def release_pages(self, layer: int | None = None) -> None:
        if self._is_file:
            page_out(self._kv if layer is None else self._kv[layer])

    def plan(self, layout: Layout) -> "Paging":
        """Makes as much hot as fits."""
        tables = [segment.visible for segment in layout.segments]

        def slots(reach: int) -> Ints:
            return np.unique(np.concatenate([table[:reach] for table in tables]))

        longest = max(map(len, tables))
        reaches = range(0, longest + BLOCK, BLOCK)
        reach = reaches[bisect_right(reaches, len(self._owner), key=lambda n: len(slots(n))) - 1]
        self._copy(slots(reach))
        return Paging(self, self._kv, self._place, reach)

    def _copy(self, slots: Ints) -> None:
        missing, needed = slots[self._place[slots] < 0], np.isin(self._owner, slots)
        spare = np.flatnonzero(~needed)
        places = np.sort(spare[np.argsort(self._owner[spare] >= 0, kind="stable")[: len(missing)]])
        old = self._owner[places]
        self.invalidate(old[old >= 0])
        for start in range(0, len(missing), self.page):
            some, where = (
                torch.tensor(x[start : start + self.page]).long() for x in (missing, places)
            )
            for layer, hot in enumerate(self.hot):
                hot[:, :, where] = self._kv[layer][:, :, some].to(hot.device)
                self.release_pages(layer)
        self._place[missing], self._owner[places] = places, missing


@dataclass
class Paging:
    """For one step, in which the first `reach` places of each table are hot."""

    pager: Pager
    kv: Tensor
    place: Ints
    reach: int
    _pages: dict[Layout, list[tuple[Layout, range, Ints]]] = field(default_factory=dict)
    _groups: dict[Layout, list[tuple[slice, Layout]]] = field(default_factory=dict)

    def groups(self, layout: Layout) -> list[tuple[slice, Layout]]:
        """The rows of so few sequences at a time that a page holds a block of each."""
        if layout not in self._groups:
            starts = [0, *layout.row_ends[:-1]][:: self.pager.page // BLOCK]
            self._groups[layout] = layout.cut(starts)
        return self._groups[layout]

    def write(self, k: Tensor, v: Tensor, layer: int, layout: Layout) -> None:
        slots, rows = layout.table[layout.base + layout.index], torch.cat([k, v]).to(self.kv.dtype)
        self.kv[layer][:, :, torch.tensor(slots).long()] = rows.cpu()
        hot = np.flatnonzero(self.place[slots] >= 0)
        self.pager.hot[layer][:, :, torch.tensor(self.place[slots[hot]]).long()] = rows[:, :, hot]
        self.pager.release_pages(layer)

    def parts(self, layer: int, layout: Layout) -> Iterator[Part]:
        if layout not in self._pages:
            self._pages[layout] = list(self._cut(layout))
        for own, places, slots in self._pages[layout]:
            if places.start < self.reach:
                yield Part(self.pager.hot[layer], own, places)
                continue
            whole = self.kv[layer].view(torch.uint8).numpy()  # NumPy gathers several times faster
            page = torch.from_numpy(whole.take(slots, 2)).view(self.kv.dtype)
            self.pager.release_pages(layer)
            yield Part(page.to(self.pager.hot.device), own, places)

    def _cut(self, layout: Layout) -> Iterator[tuple[Layout, range, Ints]]:
        """Each range of places, with a layout that points into its page, and that page's slots."""
        tables = [segment.visible for segment in layout.segments]
        longest, start = max(map(len, tables)), 0
        while start < longest:
            long = sum(len(table) > start for table in tables)
            end = start + min(LONGEST_PART, self.pager.page // long // BLOCK * BLOCK)
            if start < self.reach:
                end = min(self.reach, start + LONGEST_PART)
            own = [table[start:end] for table in tables]
            slots, pointed = np.unique(np.concatenate(own)), []
            for segment, some in zip(layout.segments, own, strict=True):
                pointed.append(table := np.zeros_like(segment.table))
                inside = self.place[some] if start < self.reach else np.searchsorted(slots, some)
                table[start : start + len(some)] = inside
            yield layout.over(pointed), range(start, end), slots
            start = end
