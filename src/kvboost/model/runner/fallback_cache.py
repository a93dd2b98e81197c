"""Splits a `transformers` cache into data for the pool and an outline without tensors."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicLayer


@dataclass(frozen=True, eq=False)
class Placeholder:
    """The description of a tensor that has been taken out of a cache."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Placeholder":
        return cls(x.shape, x.dtype, x.device)


@dataclass(frozen=True)
class Outline:
    """The structure of a `transformers` cache, from which it can be rebuilt."""

    cache: Any  # with a placeholder for each tensor
    keys: Sequence[Placeholder]  # [1, heads, tokens, head_dim], as are the values
    values: Sequence[Placeholder]
    others: Sequence[Placeholder]  # state other than KV, such as that of recurrent layers

    def filled(self, keys: Tensor, values: Tensor, data: Tensor) -> Any:
        """Rebuild the cache: `keys` and `values` come from `by_token`, `data` from `as_bytes`."""
        tensors: dict[int, Any] = {}
        for placeholders, flat in ((self.keys, keys), (self.values, values)):
            sizes = [x.shape[1] * x.shape[3] for x in placeholders]
            for x, part in zip(placeholders, flat[:, : sum(sizes)].split(sizes, 1), strict=True):
                heads = part.unflatten(1, (x.shape[1], x.shape[3])).transpose(0, 1)
                tensors[id(x)] = heads[None].to(x.dtype).contiguous()
        sizes = [x.shape.numel() * x.dtype.itemsize for x in self.others]
        for x, part in zip(self.others, data.split(sizes), strict=True):
            tensors[id(x)] = part.clone().view(x.dtype).view(x.shape).to(x.device)
        return _copied(self.cache, tensors)


def kv_layers(cache: Any, length: int) -> list[Any]:
    """Return the cache layers that hold a key and a value for each of `length` tokens."""
    return [
        item
        for item in _walk(cache, set())
        if isinstance(item, DynamicLayer)
        and not item.is_sliding
        and all(x is not None and x.ndim == 4 for x in (item.keys, item.values))
        and item.keys.shape[::2] == item.values.shape[::2] == (1, length)  # type: ignore[union-attr]
    ]


def recurrent_tensors(cache: Any) -> list[Tensor]:
    """Return the floating-point tensors of a cache that are not keys or values."""
    items = list(_walk(cache, set()))
    kv = {
        id(x) for item in items if isinstance(item, DynamicLayer) for x in (item.keys, item.values)
    }
    return [x for x in items if isinstance(x, Tensor) and x.is_floating_point() and id(x) not in kv]


def outline_of(cache: Any, length: int) -> tuple[Outline, list[Tensor]]:
    """Return the outline of a cache of `length` tokens, and its tensors other than KV."""
    layers = kv_layers(cache, length)
    keys, values = [item.keys for item in layers], [item.values for item in layers]
    placeholders = {id(x): Placeholder.of(x) for x in _walk(cache, set()) if isinstance(x, Tensor)}
    kv = {id(x) for x in keys + values}
    others = [x for x in _walk(cache, set()) if isinstance(x, Tensor) and id(x) not in kv]
    groups = ([placeholders[id(x)] for x in tensors] for tensors in (keys, values, others))
    return Outline(_copied(cache, placeholders), *groups), others


def by_token(tensors: Sequence[Tensor], start: int) -> Tensor:  # [tokens, channels]
    """Flatten [1, heads, tokens, head_dim] tensors to one row per token, from `start` on."""
    return torch.cat([x[0, :, start:].transpose(0, 1).flatten(1) for x in tensors], 1)


def as_bytes(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Concatenate the bytes of the tensors on `device`."""
    parts = (x.to(device).flatten().clone().view(torch.uint8) for x in tensors if x.numel())
    return torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *parts])


def _copied(cache: Any, replacements: Mapping[int, Any]) -> Any:
    """Deep-copy a cache, with objects replaced by id. Modules and configs stay shared."""
    shared = (x for x in _walk(cache, set()) if isinstance(x, nn.Module | PreTrainedConfig))
    return copy.deepcopy(cache, {id(x): x for x in shared} | dict(replacements))


def _walk(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield every object that is reachable from a cache, once."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if isinstance(value, Tensor | Placeholder | nn.Module | PreTrainedConfig | type):
        return
    if isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    else:
        inner = getattr(value, "__dict__", {}).values()
    for item in inner:
        yield from _walk(item, seen)
