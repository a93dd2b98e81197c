"""The memory that holds KV."""

from dataclasses import dataclass

import torch

from kvboost.errors import OptionError
from kvboost.kv.slots import Slots


@dataclass(frozen=True)
class Shape:
    """One token's KV."""

    layers: int
    heads: int
    width: int
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return self.layers * 2 * self.heads * self.width * self.dtype.itemsize


class Pool:
    """As many slots as `budget` bytes hold. On a CPU, a slot takes memory once it is used."""

    def __init__(self, shape: Shape, budget: int, device: torch.device) -> None:
        self.shape = shape
        total = min(budget // shape.bytes, 2**31 - 1)
        if not total:
            raise OptionError(f"max_cache_bytes is {budget}, but one token takes {shape.bytes:,}")
        try:
            size = shape.layers, 2, shape.heads, total, shape.width
            self.kv = torch.empty(size, dtype=shape.dtype, device=device)
            self.slots = Slots(total)
        except (RuntimeError, MemoryError) as error:
            raise OptionError(
                f"{device} has no room for {budget:,} bytes of KV; lower max_cache_bytes"
            ) from error
