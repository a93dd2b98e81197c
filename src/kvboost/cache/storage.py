"""How the cache reaches KV memory. Nothing else in the cache needs to know where that memory is."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.spec import HostKV, KVCacheSpec
from kvboost.cache.windows import WindowedSlots


class QuantState(IntEnum):
    """What quantization has done to a slot's KV."""

    NONE = 0
    INHERITED = 1  # the KV was computed after quantized KV
    QUANTIZED = 2


class KVStorage(Protocol):
    """Memory for KV and for recurrent state. It does not know which slots are in use."""

    spec: KVCacheSpec
    num_slots: int
    num_states: int

    @property
    def windows(self) -> WindowedSlots | None:
        """The slot maps, if tokens can be trimmed."""

    def read(self, slots: Ints) -> HostKV:
        """Return a copy of the KV in `slots`. The tiers' writer thread calls this too."""

    def write(self, slots: Ints, kv: HostKV) -> None: ...

    def read_state(self, state: int) -> bytes:
        """Return a copy of a state slot."""

    def write_state(self, state: int, data: memoryview) -> None: ...

    def read_bytes(self, slots: Ints, size: int) -> Any:
        """Return a copy of the first `size` bytes that `write_bytes` put in `slots`."""

    def write_bytes(self, slots: Ints, data: Any) -> None:
        """Fill `slots` with a snapshot of the Hugging Face fallback, in place of KV."""

    def key_norm(self, slots: Ints) -> float:
        """Return the mean norm of the keys in `slots`, over layers, heads and tokens."""

    def invalidate(self, slots: Ints) -> None:
        """Drop any other copy of `slots`, whose contents are about to change."""

    def free_host_memory(self) -> int | None:
        """Return the host's free bytes, or None if filling slots takes none of them."""

    def release_memory(self, slots: Ints, states: Ints) -> None:
        """Give the memory of these free slots back to the system, where that is possible."""


@dataclass
class NullStorage:
    """Storage that holds nothing, for running the cache's bookkeeping without a model."""

    spec: KVCacheSpec
    num_slots: int
    num_states: int = 0
    windows: WindowedSlots | None = None

    def read(self, slots: Ints) -> HostKV:
        return np.zeros(self.spec.host_shape(len(slots)), self.spec.numpy_dtype)

    def write(self, slots: Ints, kv: HostKV) -> None:
        pass

    def read_state(self, state: int) -> bytes:
        return bytes(self.spec.bytes_per_state)

    def write_state(self, state: int, data: memoryview) -> None:
        pass

    def read_bytes(self, slots: Ints, size: int) -> bytes:
        return bytes(size)

    def write_bytes(self, slots: Ints, data: Any) -> None:
        pass

    def key_norm(self, slots: Ints) -> float:
        return 0

    def invalidate(self, slots: Ints) -> None:
        pass

    def free_host_memory(self) -> None:
        return None

    def release_memory(self, slots: Ints, states: Ints) -> None:
        pass
