"""The pool of a model with sliding windows, whose tokens can be trimmed. See `windows.py`."""

import sys
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.pool import KVPool, PoolPart
from kvboost.cache.spec import HostKV, KVCacheSpec
from kvboost.cache.windows import SlotMap, WindowedSlots
from kvboost.kernels import free_pages


class WindowedPool(KVPool):
    """Keeps the windowed layers of each layer group in a tensor apart from the others."""

    windows: WindowedSlots

    @staticmethod
    def can_hold(spec: KVCacheSpec, device: torch.device) -> bool:
        """The two kinds of layer can share a budget only where untouched memory is free."""
        frees_pages = device.type == "cpu" and sys.platform == "linux"
        return frees_pages and bool(spec.windowed_bytes_per_token) and not spec.states

    def _allocate(
        self, device: torch.device, spill_dir: str | None, spills: bool
    ) -> list[PoolPart]:
        parts: list[PoolPart] = []
        self.windows = windows = WindowedSlots(self.spec, self.num_slots, partial(_relocate, parts))
        for number, group in enumerate(self.spec.groups):
            slides = np.array([bool(self.spec.layers[n].sliding_window) for n in group.layers])
            for slot_map, chosen in (windows.unwindowed, ~slides), (windows.windowed, slides):
                if layers := np.flatnonzero(chosen).tolist():
                    shape = len(layers), *group.shape(slot_map.capacity)[1:]
                    kv = torch.empty(shape, dtype=self.spec.dtype, device=device)
                    parts.append(PoolPart(kv, number, layers, slot_map))
        return parts

    def read(self, slots: Ints) -> HostKV:
        spec = self.spec
        groups = [np.empty(group.shape(len(slots)), spec.numpy_dtype) for group in spec.groups]
        with self.windows.lock:
            for part in self.parts:
                kv = np.take(self._as_numpy(part.kv), part.physical(slots), 3)
                groups[part.group][part.layers] = kv
        return spec.join(groups)

    def write(self, slots: Ints, kv: HostKV | Tensor) -> None:
        groups = self.spec.split(self._as_numpy(kv) if isinstance(kv, Tensor) else kv)
        for part in self.parts:
            target = self._as_numpy(part.kv)
            target[:, :, :, part.physical(slots)] = groups[part.group][part.layers]

    def key_norm(self, slots: Ints) -> float:
        total, count = 0.0, 0
        whole = slots[~self.windows.is_trimmed(slots)]
        for part in (part for part in self.parts if part.group == 0):
            held = part.physical(slots if part.slot_map is self.windows.unwindowed else whole)
            norms = part.kv[:, 0, :, torch.tensor(held)].float().norm(dim=-1)
            total, count = total + float(norms.nan_to_num(0).sum()), count + norms.numel()
        return total / max(count, 1)

    def release_memory(self, slots: Ints, states: Ints) -> None:
        self.windows.compact(self.windows.unwindowed)
        self.windows.compact(self.windows.windowed)


def _relocate(parts: list[PoolPart], slot_map: SlotMap, old: Ints, new: Ints) -> None:
    for kv in (part.kv for part in parts if part.slot_map is slot_map):
        for layer in kv.view(torch.uint8).numpy():  # one at a time, which bounds the copy
            layer[:, :, new] = layer[:, :, old]
        free_pages(kv.flatten(0, 2)[:, slot_map.touched :])
