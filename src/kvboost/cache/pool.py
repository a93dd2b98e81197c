"""The memory that holds KV."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost.arrays import Ints, runs
from kvboost.cache.paging import Pager
from kvboost.cache.slots import SlotAllocator
from kvboost.cache.snapshots import Snapshots
from kvboost.cache.spec import KVCacheSpec
from kvboost.errors import OptionError
from kvboost.kernels import free_pages
from kvboost.kernels.devices import indices, transferring
from kvboost.kernels.spill import SpillFile

HostKV = NDArray[
    Any
]  # KV in host memory: [layers, 2, kv heads, tokens, width] of `KVCacheSpec.plain`


class Loss(IntEnum):
    """What quantization has done to a slot's KV."""

    NONE = 0
    INHERITED = 1  # it was computed after quantized KV
    QUANTIZED = 2


class KVPool:
    """As many slots as `budget` bytes hold. On a CPU, a slot takes memory once it is used.

    With `kv_budget`, only so many bytes are on the device. The pool itself is then a file in
    `spill_dir` if the device is a CPU, and host memory otherwise.
    """

    def __init__(
        self,
        spec: KVCacheSpec,
        budget: int,
        device: torch.device,
        kv_budget: int | None = None,
        spill_dir: str | None = None,
    ) -> None:
        self.spec = spec
        total = min(budget // spec.bytes_per_token, 2**31 - 1)
        if not total:
            raise OptionError(
                f"max_cache_bytes is {budget}, but one token takes {spec.bytes_per_token:,}"
            )
        try:
            size = spec.num_layers, 2, spec.kv_heads, total, spec.head_dim
            if kv_budget and device.type == "cpu":
                self.spill = SpillFile(spill_dir)
                self.kv = (
                    self.spill.reserve(total * spec.bytes_per_token).view(spec.dtype).view(size)
                )
            else:
                self.kv = torch.empty(size, dtype=spec.dtype, device="cpu" if kv_budget else device)
            self.pager = Pager(self.kv, kv_budget, device) if kv_budget else None
            self.slots = SlotAllocator(total)
            self.loss = np.zeros(total, np.uint8)
        except (RuntimeError, MemoryError) as error:
            raise OptionError(
                f"{device} has no room for {budget:,} bytes of KV; lower max_cache_bytes"
            ) from error
        self.before_reuse: Callable[[Ints], None] | None = None
        self.snapshots = Snapshots(self)

    def start_over(self) -> None:
        self.slots, self.snapshots = SlotAllocator(self.slots.total), Snapshots(self)

    def vacate(self, slots: Ints) -> None:
        """Give notice that these slots are about to lose their KV."""
        if self.pager:
            self.pager.forget(slots)
        if self.before_reuse:
            self.before_reuse(slots)

    def take(self, count: int, loss: Loss = Loss.NONE) -> Ints:
        slots = self.slots.take(count)
        self.vacate(slots)
        self.loss[slots] = loss
        return slots

    def read(self, slots: Ints) -> HostKV:
        """A copy. On a CPU it uses NumPy alone, so any thread may call it."""
        if self.kv.is_cpu:
            kv = np.take(self._plain(self.kv), slots, 3)
            self.release()
            return kv
        with transferring(self.kv.device, after_work=True):
            return self._plain(self.kv[:, :, :, indices(slots, self.kv.device)].cpu())

    def write(self, slots: Ints, kv: HostKV | torch.Tensor) -> None:
        for at, first, count in runs(slots):
            part, target = kv[:, :, :, at : at + count], self.kv[:, :, :, first : first + count]
            if isinstance(part, torch.Tensor):
                target.copy_(part)
            elif target.is_cpu and not part.flags.writeable:  # PyTorch would copy it twice
                self._plain(target)[...] = part
            else:
                target.copy_(torch.from_numpy(np.require(part, None, "W")).view(target.dtype))
        self.release()

    def release(self) -> None:
        """If it is paged, let go of the pages that were touched."""
        if self.pager:
            self.pager.release()

    def key_norm(self, slots: Ints) -> float:
        """The mean over layers, heads and tokens."""
        keys = self.kv[:, 0, :, torch.tensor(slots, dtype=torch.long)]
        return float(keys.float().norm(dim=-1).nan_to_num(0).mean())

    def free_memory(self) -> None:
        """On a CPU, give the pages of free slots back to the system."""
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if not self.kv.is_cpu:
            return
        free = self.slots.freed()
        self.vacate(free)
        for _, first, count in runs(free):
            free_pages(self.kv.flatten(0, 2)[:, first : first + count])

    def _plain(self, kv: torch.Tensor) -> HostKV:
        return kv.view(torch.uint8).numpy().view(self.spec.numpy_dtype)
