"""The state of recurrent layers after a token, kept in the pool's own slots."""

import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints

if TYPE_CHECKING:
    from kvboost.cache.pool import KVPool


@dataclass(frozen=True)
class _Snapshot:
    outline: object
    slots: Ints
    size: int


class Snapshots:
    """Each hangs on the slot of the token that it follows, and goes when that slot is freed."""

    def __init__(self, pool: "KVPool") -> None:
        self._pool = weakref.proxy(pool)
        self._kept: OrderedDict[int, _Snapshot] = OrderedDict()  # the least recently used first
        self.slots_held = 0

    def __len__(self) -> int:
        return len(self._kept)

    def slots_for(self, data: Tensor) -> int:
        return -(-len(data) // int(self._pool.spec.bytes_per_token))

    def write(self, anchor: int, outline: object, data: Tensor) -> None:
        """Unless there is no room. `data` is bytes."""
        pool, count = self._pool, self.slots_for(data)
        if anchor in self._kept or count > pool.slots.free:
            return
        slots, padded = pool.take(count), data.new_zeros(count * pool.spec.bytes_per_token)
        padded[: len(data)] = data
        pool.kv[:, :, :, slots] = padded.view(pool.kv.dtype).view(
            1, 2, 1, count, pool.spec.head_dim
        )
        self._kept[anchor] = _Snapshot(outline, slots, len(data))
        self.slots_held += count
        pool.slots.on_free = self._freed

    def read(self, anchor: int) -> tuple[object, Tensor]:
        self._kept.move_to_end(anchor)
        kept = self._kept[anchor]
        data = self._pool.kv[:, :, :, kept.slots].flatten().view(torch.uint8)
        return kept.outline, data[: kept.size]

    def reach(self, slots: Ints) -> int:
        """How many of these slots lead up to the last snapshot among them."""
        return int(self._places(slots).max(initial=-1)) + 1

    def hand_over(self, own: Ints, cached: Ints) -> None:
        """From a sequence's slots to those in which the cache already had the same tokens."""
        for place in self._places(own[: len(cached)]):
            if int(cached[place]) not in self._kept:
                self._kept[int(cached[place])] = self._kept.pop(int(own[place]))

    def give_way(self, pinned: Ints) -> bool:
        """Drop the least recently used that hangs on none of these slots, if there is any."""
        anchors = np.fromiter(self._kept, np.int32)
        for anchor in anchors[~np.isin(anchors, pinned)][:1].tolist():
            self._drop(anchor)
            return True
        return False

    def slots_on(self, anchors: Ints) -> list[Ints]:
        return [self._kept[int(anchors[place])].slots for place in self._places(anchors)]

    def _places(self, slots: Ints) -> Ints:
        return np.flatnonzero(np.isin(slots, list(self._kept)))

    def _freed(self, slots: Ints) -> None:
        for anchor in self._kept.keys() & slots.tolist():
            self._drop(anchor)

    def _drop(self, anchor: int) -> None:
        slots = self._kept.pop(anchor).slots
        self.slots_held -= len(slots)
        self._pool.slots.release(slots)
