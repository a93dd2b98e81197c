"""The host tier's own memory, apart from the pool."""

import numpy as np
import torch

from kvboost.cache.store.record import Bytes


class HostMemory:
    """Holds up to `budget` bytes of records, in pinned memory if the pool is on a CUDA device."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.total, self._used, self._pinned = budget, 0, device.type == "cuda"

    def store(self, record: Bytes) -> memoryview | None:
        if self._used + len(record) > self.total:
            return None
        array = torch.empty(len(record), dtype=torch.uint8, pin_memory=self._pinned).numpy()
        array[:] = np.frombuffer(record, np.uint8)
        self._used += len(record)
        return array.data

    def read(self, handle: memoryview) -> Bytes:
        return handle

    def free(self, handle: memoryview) -> None:
        self._used -= len(handle)
