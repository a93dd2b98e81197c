"""What each layer of a model keeps in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

# KV in host memory, in the shape that `KVCacheSpec.host_shape` gives. Axis 3 is the tokens.
HostKV = NDArray[Any]

# State slots take half of the budget, but there is at most one for this many token slots.
MIN_TOKENS_PER_STATE = 32


@dataclass(frozen=True)
class AttentionSpec:
    """The cache spec of an attention layer that has KV of its own.

    It keeps a plane of keys and one of values. With multi-head latent attention (MLA) it keeps one
    plane of latents, each of which begins with the RoPE part of the key.
    """

    kv_heads: int
    head_dim: int
    dtype: "torch.dtype"
    sliding_window: int | None = None
    is_latent: bool = False

    @property
    def planes(self) -> int:
        return 1 if self.is_latent else 2

    @property
    def bytes_per_token(self) -> int:
        return self.planes * self.kv_heads * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True)
class LayerGroup:
    """The layers whose KV has one shape."""

    spec: AttentionSpec
    layers: tuple[int, ...]

    def shape(self, tokens: int) -> tuple[int, int, int, int, int]:
        return len(self.layers), self.spec.planes, self.spec.kv_heads, tokens, self.spec.head_dim


@dataclass(frozen=True)
class KVCacheSpec:
    """What a model caches: KV for each token, and recurrent state for each sequence.

    A layer that reads another's KV has no entry. All KV has one dtype, and state is float32.
    """

    layers: tuple[AttentionSpec, ...]
    states: tuple[tuple[int, ...], ...] = ()  # the shape of each convolution's or recurrence's

    @classmethod
    def uniform(cls, num_layers: int, kv_heads: int, head_dim: int, dtype: "torch.dtype") -> Self:
        """Build the spec of a model whose layers all have full attention."""
        return cls((AttentionSpec(kv_heads, head_dim, dtype),) * num_layers)

    def with_dtype(self, dtype: "torch.dtype") -> Self:
        return replace(self, layers=tuple(replace(layer, dtype=dtype) for layer in self.layers))

    def for_all_ranks(self, world_size: int) -> Self:
        """Return the spec of the whole model, given that of one tensor-parallel rank."""
        layers = (replace(layer, kv_heads=layer.kv_heads * world_size) for layer in self.layers)
        return replace(self, layers=tuple(layers))

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        members: dict[AttentionSpec, list[int]] = {}
        for number, layer in enumerate(self.layers):
            members.setdefault(replace(layer, sliding_window=None), []).append(number)
        return tuple(LayerGroup(spec, tuple(layers)) for spec, layers in members.items())

    @property
    def is_uniform(self) -> bool:
        """Whether all that is cached is keys and values of one shape."""
        return len(self.groups) == 1 and not self.layers[0].is_latent and not self.states

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def kv_heads(self) -> int:
        """The most KV heads that a layer has."""
        return max(layer.kv_heads for layer in self.layers)

    @property
    def dtype(self) -> "torch.dtype":
        return self.layers[0].dtype

    @cached_property
    def bytes_per_token(self) -> int:
        """The size of one slot, which holds one token's KV for every layer."""
        return sum(layer.bytes_per_token for layer in self.layers)

    @cached_property
    def windowed_bytes_per_token(self) -> int:
        """The part of a slot that belongs to layers with a sliding window."""
        return sum(layer.bytes_per_token for layer in self.layers if layer.sliding_window)

    @cached_property
    def bytes_per_state(self) -> int:
        """The size of one state slot, which holds the state of every recurrent layer."""
        return 4 * sum(map(prod, self.states))

    def states_in(self, budget: int) -> int:
        """Return how many state slots a pool of `budget` bytes has."""
        if not (size := self.bytes_per_state):
            return 0
        return max(1, budget // (size + max(size, MIN_TOKENS_PER_STATE * self.bytes_per_token)))

    def budget_for(self, tokens: int) -> int:
        """Return a budget with which the pool has slots for `tokens` tokens."""
        size = tokens * self.bytes_per_token
        return size + max(size, self.bytes_per_state) if self.states else size

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The dtype of this KV in host arrays. NumPy has no bfloat16, so those bits are uint16."""
        return np.dtype("u2" if str(self.dtype) == "torch.bfloat16" else f"f{self.dtype.itemsize}")

    def host_shape(self, tokens: int) -> tuple[int, int, int, int, int]:
        """Return the shape of `HostKV`: that of the only group, or else one row for each token."""
        if len(self.groups) == 1:
            return self.groups[0].shape(tokens)
        return 1, 1, 1, tokens, self.bytes_per_token // self.dtype.itemsize

    def join(self, parts: Sequence[HostKV]) -> HostKV:
        """Return the `HostKV` that has these parts, one for each group."""
        if len(parts) == 1:
            return parts[0]
        rows = [np.moveaxis(part, 3, 0).reshape(part.shape[3], -1) for part in parts]
        return np.concatenate(rows, 1)[None, None, None]

    def split(self, kv: HostKV) -> list[HostKV]:
        """Return each group's part of a `HostKV`."""
        if len(self.groups) == 1:
            return [kv]
        shapes = [group.shape(1) for group in self.groups]
        rows = np.split(kv[0, 0, 0], np.cumsum([prod(shape) for shape in shapes[:-1]]), 1)
        pairs = zip(rows, shapes, strict=True)
        return [np.moveaxis(x.reshape(-1, *shape[:3], shape[4]), 0, 3) for x, shape in pairs]
