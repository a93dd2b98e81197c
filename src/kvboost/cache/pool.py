"""The tensors that hold all KV and recurrent state, running and cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints, runs
from kvboost.cache.memory import free_host_memory
from kvboost.cache.paging import Pager
from kvboost.cache.spec import HostKV, KVCacheSpec
from kvboost.cache.windows import SlotMap, WindowedSlots
from kvboost.errors import OptionError
from kvboost.kernels import free_pages
from kvboost.kernels.devices import download, exclusive, indices, transfer_stream, upload
from kvboost.kernels.spill import SpillFile

MAX_MPS_ELEMENTS = 2**31 - 1  # MPS cannot index a view of a larger tensor (pytorch#188756)


@dataclass(frozen=True)
class PoolPart:
    """One tensor of a pool, with all or some of the layers of a layer group."""

    kv: Tensor  # [layers, planes, kv heads, physical slots, head_dim]
    group: int
    layers: list[int]  # as indices into the group's
    slot_map: SlotMap | None = None  # None if slots index the tensor directly

    def physical(self, slots: Ints) -> Ints:
        return self.slot_map.of(slots) if self.slot_map else slots


class KVPool:
    """A `KVStorage` with as many slots as fit in `total_bytes`. A slot holds one token's KV.

    For a model with recurrent layers, part of those bytes is state slots. On a CPU, a slot takes
    memory only once it is written. With `device_bytes`, only that many bytes are on the device, and
    the pool itself is in host memory, or in a file in `spill_dir` if the device is a CPU.
    """

    windows: WindowedSlots | None = None

    def __init__(
        self,
        spec: KVCacheSpec,
        total_bytes: int,
        device: torch.device,
        device_bytes: int | None = None,
        spill_dir: str | None = None,
        num_states: int | None = None,  # in place of the share that `spec` gives them
    ) -> None:
        self.spec = spec
        self.num_states = spec.states_in(total_bytes) if num_states is None else num_states
        kv_bytes = total_bytes - self.num_states * spec.bytes_per_state
        self.num_slots = min(kv_bytes // spec.bytes_per_token, 2**31 - 1)
        if device.type == "mps" and not device_bytes:
            widest = max(prod(group.shape(1)) for group in spec.groups)
            self.num_slots = min(self.num_slots, MAX_MPS_ELEMENTS // widest)
        if self.num_slots < 1:
            state = f", and a sequence's state {spec.bytes_per_state:,}" if spec.states else ""
            raise OptionError(
                f"max_cache_bytes is {total_bytes}, but one token takes "
                f"{spec.bytes_per_token:,}{state}"
            )
        try:
            home = torch.device("cpu") if device_bytes else device
            self.parts = self._allocate(
                home, spill_dir, bool(device_bytes) and device.type == "cpu"
            )
            self.groups = [part.kv for part in self.parts]
            self.pager = Pager(self.kv, device_bytes, device) if device_bytes else None
            floats = spec.bytes_per_state // 4
            self._states = torch.empty(self.num_states, floats, dtype=torch.float32, device=device)
        except (RuntimeError, MemoryError) as error:
            raise OptionError(
                f"{device} has no room for {total_bytes:,} bytes of KV; lower max_cache_bytes"
            ) from error
        self.device = self.groups[0].device
        by_number = {
            spec.groups[part.group].layers[index]: (layer, part.slot_map)
            for part in self.parts
            for index, layer in zip(part.layers, part.kv, strict=True)
        }
        # Each attention layer's [planes, kv heads, slots, head_dim], and each recurrent one's
        # [state slots, ...].
        self.layers = [by_number[number][0] for number in range(spec.num_layers)]
        self.slot_maps = [by_number[number][1] for number in range(spec.num_layers)]
        parts = self._states.split([*map(prod, spec.states)], 1) if spec.states else ()
        self.states = [torch.unflatten(x, 1, s) for x, s in zip(parts, spec.states, strict=True)]

    def _allocate(
        self, device: torch.device, spill_dir: str | None, spills: bool
    ) -> list[PoolPart]:
        spec = self.spec
        shapes = [group.shape(self.num_slots) for group in spec.groups]
        if spills:
            self.spill = SpillFile(spill_dir)
            memory = self.spill.reserve(self.num_slots * spec.bytes_per_token)
            tensors = [memory.view(spec.dtype).view(*shapes)]
        else:
            tensors = [torch.empty(x, dtype=spec.dtype, device=device) for x in shapes]
        return [PoolPart(kv, number, [*range(len(kv))]) for number, kv in enumerate(tensors)]

    @property
    def kv(self) -> Tensor:  # [layers, planes, kv heads, slots, head_dim]
        """The KV of a model whose layers are all of one shape."""
        (kv,) = self.groups
        return kv

    def read(self, slots: Ints) -> HostKV:
        if self.device.type == "cpu":
            # NumPy alone: PyTorch would start an OpenMP team in the caller's thread.
            parts = [np.take(self._as_numpy(kv), slots, 3) for kv in self.groups]
            self._page_out()
            return self.spec.join(parts)
        with transfer_stream(self.device, after_work=True):
            wanted = indices(slots, self.device)
            copies = download([kv.index_select(3, wanted) for kv in self.groups])
        return self.spec.join([*map(self._as_numpy, copies)])

    def write(self, slots: Ints, kv: HostKV | Tensor) -> None:
        parts: Sequence[Any] = [kv] if isinstance(kv, Tensor) else self.spec.split(kv)
        if self.device.type != "cpu":
            with exclusive(self.device):
                wanted = indices(slots, self.device)
                for part, group in zip(parts, self.groups, strict=True):
                    source = part if isinstance(part, Tensor) else torch.from_numpy(np.array(part))
                    group[:, :, :, wanted] = upload(source.view(group.dtype), self.device)
            return
        for at, first, count in runs(slots):
            for source, group in zip(parts, self.groups, strict=True):
                part, target = source[..., at : at + count, :], group[..., first : first + count, :]
                if isinstance(part, Tensor):
                    target.copy_(part)
                elif not part.flags.writeable:  # PyTorch would copy it twice
                    self._as_numpy(target)[...] = part
                else:
                    target.copy_(torch.from_numpy(np.require(part, None, "W")).view(target.dtype))
        self._page_out()

    def read_state(self, state: int) -> bytes:
        with exclusive(self.device):
            return self._states[state].cpu().numpy().tobytes()

    def write_state(self, state: int, data: memoryview) -> None:
        with exclusive(self.device):
            self._states[state] = upload(np.frombuffer(data, np.float32), self._states.device)

    def read_bytes(self, slots: Ints, size: int) -> Tensor:
        with exclusive(self.device):
            return self.kv[:, :, :, slots].flatten().view(torch.uint8)[:size]

    def write_bytes(self, slots: Ints, data: Tensor) -> None:
        with exclusive(self.device):
            padded = data.new_zeros(len(slots) * self.spec.bytes_per_token)
            padded[: len(data)] = data
            shape = self.spec.host_shape(len(slots))
            self.kv[:, :, :, slots] = padded.view(self.kv.dtype).view(shape)

    def key_norm(self, slots: Ints) -> float:
        with exclusive(self.device):
            keys = self.groups[0][:, 0, :, indices(slots, self.device)]
            return float(keys.float().norm(dim=-1).nan_to_num(0).mean())

    def invalidate(self, slots: Ints) -> None:
        if self.pager:
            self.pager.invalidate(slots)

    def free_host_memory(self) -> int | None:
        return free_host_memory() if self.device.type == "cpu" else None

    def release_memory(self, slots: Ints, states: Ints) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if self.device.type != "cpu":
            return
        for _, first, count in runs(slots):
            for kv in self.groups:
                free_pages(kv.flatten(0, 2)[:, first : first + count])
        for state in states.tolist():
            free_pages(self._states[state, None])

    def _page_out(self) -> None:
        """If the pool is a file, drop the pages that were just touched from memory."""
        if self.pager:
            self.pager.release_pages()

    def _as_numpy(self, kv: Tensor) -> HostKV:
        return kv.view(torch.uint8).numpy().view(self.spec.numpy_dtype)
