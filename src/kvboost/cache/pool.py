"""The tensor that holds all KV, running and cached."""

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints, runs
from kvboost.cache.memory import free_host_memory
from kvboost.cache.paging import Pager
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.storage import HostKV
from kvboost.errors import OptionError
from kvboost.kernels import free_pages
from kvboost.kernels.devices import indices, transfer_stream
from kvboost.kernels.spill import SpillFile


class KVPool:
    """A `KVStorage` with as many slots as fit in `total_bytes`. A slot holds one token's KV.

    On a CPU, a slot takes memory only once it is written. With `device_bytes`, only that many bytes
    are on the device, and the pool itself is in host memory, or in a file in `spill_dir` if the
    device is a CPU.
    """

    def __init__(
        self,
        spec: KVCacheSpec,
        total_bytes: int,
        device: torch.device,
        device_bytes: int | None = None,
        spill_dir: str | None = None,
    ) -> None:
        self.spec = spec
        self.num_slots = min(total_bytes // spec.bytes_per_token, 2**31 - 1)
        if not self.num_slots:
            raise OptionError(
                f"max_cache_bytes is {total_bytes}, but one token takes {spec.bytes_per_token:,}"
            )
        shape = spec.num_layers, 2, spec.kv_heads, self.num_slots, spec.head_dim
        try:
            if device_bytes and device.type == "cpu":
                self.spill = SpillFile(spill_dir)
                memory = self.spill.reserve(self.num_slots * spec.bytes_per_token)
                self.kv = memory.view(spec.dtype).view(shape)
            else:
                home = "cpu" if device_bytes else device
                self.kv = torch.empty(shape, dtype=spec.dtype, device=home)
            self.pager = Pager(self.kv, device_bytes, device) if device_bytes else None
        except (RuntimeError, MemoryError) as error:
            raise OptionError(
                f"{device} has no room for {total_bytes:,} bytes of KV; lower max_cache_bytes"
            ) from error

    def read(self, slots: Ints) -> HostKV:
        if self.kv.is_cpu:  # NumPy alone: PyTorch would start an OpenMP team in the caller's thread
            kv = np.take(self._as_numpy(self.kv), slots, 3)
            self._page_out()
            return kv
        with transfer_stream(self.kv.device, after_work=True):
            return self._as_numpy(self.kv[:, :, :, indices(slots, self.kv.device)].cpu())

    def write(self, slots: Ints, kv: HostKV | Tensor) -> None:
        for at, first, count in runs(slots):
            part, target = kv[:, :, :, at : at + count], self.kv[:, :, :, first : first + count]
            if isinstance(part, Tensor):
                target.copy_(part)
            elif target.is_cpu and not part.flags.writeable:  # PyTorch would copy it twice
                self._as_numpy(target)[...] = part
            else:
                target.copy_(torch.from_numpy(np.require(part, None, "W")).view(target.dtype))
        self._page_out()

    def read_state(self, slots: Ints, size: int) -> Tensor:
        return self.kv[:, :, :, slots].flatten().view(torch.uint8)[:size]

    def write_state(self, slots: Ints, data: Tensor) -> None:
        padded = data.new_zeros(len(slots) * self.spec.bytes_per_token)
        padded[: len(data)] = data
        shape = *self.kv.shape[:3], len(slots), self.spec.head_dim
        self.kv[:, :, :, slots] = padded.view(self.kv.dtype).view(shape)

    def key_norm(self, slots: Ints) -> float:
        keys = self.kv[:, 0, :, torch.tensor(slots, dtype=torch.long)]
        return float(keys.float().norm(dim=-1).nan_to_num(0).mean())

    def invalidate(self, slots: Ints) -> None:
        if self.pager:
            self.pager.invalidate(slots)

    def free_host_memory(self) -> int | None:
        return free_host_memory() if self.kv.is_cpu else None

    def release_memory(self, slots: Ints) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if self.kv.is_cpu:
            for _, first, count in runs(slots):
                free_pages(self.kv.flatten(0, 2)[:, first : first + count])

    def _page_out(self) -> None:
        """If the pool is a file, drop the pages that were just touched from memory."""
        if self.pager:
            self.pager.release_pages()

    def _as_numpy(self, kv: Tensor) -> HostKV:
        return kv.view(torch.uint8).numpy().view(self.spec.numpy_dtype)
