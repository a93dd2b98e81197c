"""What each layer of a model keeps in the KV cache."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class AttentionSpec:
    """The cache spec of one attention layer: a key and a value for each token and KV head."""

    kv_heads: int
    head_dim: int
    dtype: "torch.dtype"
    sliding_window: int | None = None  # limits attention only: the cache keeps every token

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True)
class KVCacheSpec:
    """The cache specs of the layers that share one pool. Their KV must have the same shape."""

    layers: tuple[AttentionSpec, ...]

    def __post_init__(self) -> None:
        if len({replace(layer, sliding_window=None) for layer in self.layers}) != 1:
            raise ValueError(f"these layers cannot share a pool: {set(self.layers)}")

    @classmethod
    def uniform(cls, num_layers: int, kv_heads: int, head_dim: int, dtype: "torch.dtype") -> Self:
        """Build the spec of a model whose layers all have full attention."""
        return cls((AttentionSpec(kv_heads, head_dim, dtype),) * num_layers)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def kv_heads(self) -> int:
        return self.layers[0].kv_heads

    @property
    def head_dim(self) -> int:
        return self.layers[0].head_dim

    @property
    def dtype(self) -> "torch.dtype":
        return self.layers[0].dtype

    @property
    def bytes_per_token(self) -> int:
        """The size of one slot, which holds one token's KV for every layer."""
        return self.num_layers * self.layers[0].bytes_per_token

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The dtype of this KV in host arrays. NumPy has no bfloat16, so those bits are uint16."""
        return np.dtype("u2" if str(self.dtype) == "torch.bfloat16" else f"f{self.dtype.itemsize}")
