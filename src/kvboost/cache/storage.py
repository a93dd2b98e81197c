"""How the cache reaches KV memory. Nothing else in the cache needs to know where that memory is."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.cache.spec import KVCacheSpec

# KV in host memory: [layers, 2, kv heads, tokens, head_dim], of the spec's `numpy_dtype`.
HostKV = NDArray[Any]


class QuantState(IntEnum):
    """What quantization has done to a slot's KV."""

    NONE = 0
    INHERITED = 1  # the KV was computed after quantized KV
    QUANTIZED = 2


class KVStorage(Protocol):
    """Memory for `num_slots` tokens' KV. It does not know which slots are in use."""

    spec: KVCacheSpec
    num_slots: int

    def read(self, slots: Ints) -> HostKV:
        """Return a copy of the KV in `slots`. The tiers' writer thread calls this too."""

    def write(self, slots: Ints, kv: HostKV) -> None: ...

    def read_state(self, slots: Ints, size: int) -> Any:
        """Return a copy of the first `size` bytes that `write_state` put in `slots`."""

    def write_state(self, slots: Ints, data: Any) -> None:
        """Fill `slots` with the bytes of a snapshot, in place of KV."""

    def key_norm(self, slots: Ints) -> float:
        """Return the mean norm of the keys in `slots`, over layers, heads and tokens."""

    def invalidate(self, slots: Ints) -> None:
        """Drop any other copy of `slots`, whose contents are about to change."""

    def free_host_memory(self) -> int | None:
        """Return the host's free bytes, or None if filling slots takes none of them."""

    def release_memory(self, slots: Ints) -> None:
        """Give the memory of these free slots back to the system, where that is possible."""


@dataclass
class NullStorage:
    """Storage that holds nothing, for running the cache's bookkeeping without a model."""

    spec: KVCacheSpec
    num_slots: int

    def read(self, slots: Ints) -> HostKV:
        spec = self.spec
        shape = spec.num_layers, 2, spec.kv_heads, len(slots), spec.head_dim
        return np.zeros(shape, spec.numpy_dtype)

    def write(self, slots: Ints, kv: HostKV) -> None:
        pass

    def read_state(self, slots: Ints, size: int) -> bytes:
        return bytes(size)

    def write_state(self, slots: Ints, data: Any) -> None:
        pass

    def key_norm(self, slots: Ints) -> float:
        return 0

    def invalidate(self, slots: Ints) -> None:
        pass

    def free_host_memory(self) -> None:
        return None

    def release_memory(self, slots: Ints) -> None:
        pass
