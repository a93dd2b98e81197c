"""Takes a stock cache apart, into what goes into the pool and an outline that holds no tensors."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicLayer


@dataclass(frozen=True, eq=False)
class Hole:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Hole":
        return cls(x.shape, x.dtype, x.device)


@dataclass(frozen=True)
class Outline:
    cache: Any  # with a hole in place of each tensor
    keys: Sequence[Hole]  # [1, heads, tokens, width], as are the values
    values: Sequence[Hole]
    others: Sequence[Hole]

    def filled(self, keys: Tensor, values: Tensor, data: Tensor) -> Any:
        """`keys` and `values` are as `by_token` gives them, and `data` as `as_bytes` does."""
        tensors: dict[int, Any] = {}
        for holes, flat in ((self.keys, keys), (self.values, values)):
            sizes = [hole.shape[1] * hole.shape[3] for hole in holes]
            for hole, part in zip(holes, flat[:, : sum(sizes)].split(sizes, 1), strict=True):
                heads = part.unflatten(1, (hole.shape[1], hole.shape[3])).transpose(0, 1)
                tensors[id(hole)] = heads[None].to(hole.dtype).contiguous()
        sizes = [hole.shape.numel() * hole.dtype.itemsize for hole in self.others]
        for hole, part in zip(self.others, data.split(sizes), strict=True):
            tensors[id(hole)] = part.clone().view(hole.dtype).view(hole.shape).to(hole.device)
        return _copied(self.cache, tensors)


def kv_layers(cache: Any, length: int) -> list[Any]:
    """Those that hold a key and a value for each of so many tokens."""
    return [
        each
        for each in _walk(cache, set())
        if isinstance(each, DynamicLayer)
        and not each.is_sliding
        and all(x is not None and x.ndim == 4 for x in (each.keys, each.values))
        and each.keys.shape[::2] == each.values.shape[::2] == (1, length)  # type: ignore[union-attr]
    ]


def outline_of(cache: Any, length: int) -> tuple[Outline, list[Tensor]]:
    """And the tensors beside KV."""
    layers = kv_layers(cache, length)
    keys, values = [each.keys for each in layers], [each.values for each in layers]
    holes = {id(x): Hole.of(x) for x in _walk(cache, set()) if isinstance(x, Tensor)}
    kv = {id(x) for x in keys + values}
    others = [x for x in _walk(cache, set()) if isinstance(x, Tensor) and id(x) not in kv]
    own = ([holes[id(x)] for x in tensors] for tensors in (keys, values, others))
    return Outline(_copied(cache, holes), *own), others


def by_token(tensors: Sequence[Tensor], start: int) -> Tensor:  # [tokens, channels]
    return torch.cat([x[0, :, start:].transpose(0, 1).flatten(1) for x in tensors], 1)


def as_bytes(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    parts = (x.to(device).flatten().clone().view(torch.uint8) for x in tensors if x.numel())
    return torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *parts])


def _copied(cache: Any, swaps: Mapping[int, Any]) -> Any:
    shared = (x for x in _walk(cache, set()) if isinstance(x, nn.Module | PreTrainedConfig))
    return copy.deepcopy(cache, {id(x): x for x in shared} | dict(swaps))


def _walk(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if isinstance(value, Tensor | Hole | nn.Module | PreTrainedConfig | type):
        return
    if isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    else:
        inner = getattr(value, "__dict__", {}).values()
    for each in inner:
        yield from _walk(each, seen)
