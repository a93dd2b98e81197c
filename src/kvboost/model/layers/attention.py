"""The attention function that the shadow's modules call, and the step that it serves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvboost.cache.paging import Paging
from kvboost.kernels import Layout, ReferenceKernels, Scoring

ATTENTION = "kvboost"


class Reached(Exception):
    """Leaves the model's own loop over layers, once a step's last layer has its KV."""


@dataclass(frozen=True)
class AttentionLayerSpec:
    """One of a pass's calls to attention, which has one layer of the pool."""

    scoring: Scoring
    # Of the channels of queries and keys, if it is not already the pool's: with `pairs` rotated
    # pairs, channel i turns with channel i + pairs. No score changes, and one kernel moves all.
    order: Tensor | None = None


@dataclass(frozen=True)
class Final:
    """The rows that want logits. Of the others, the model's last layer need give only the KV."""

    rows: list[int]
    layout: Layout | None  # of those rows alone, if there are any


@dataclass
class Step:
    kernels: ReferenceKernels
    kv: Tensor  # [layers, 2, kv heads, slots, width]
    layout: Layout
    sites: Sequence[AttentionLayerSpec]
    last_layer: int | None = None
    final: Final | None = None
    layer: int = 0  # the next to attend
    tiles: Sequence[tuple[slice, Layout]] = ()  # in which each layer takes the rows, if in any
    paging: Paging | None = None


# Not a keyword argument, as some families drop those on the way down.
current_step: ContextVar[Step] = ContextVar("current_step")


@contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, rows, width]
    key: Tensor,  # [1, kv heads, rows, width]
    value: Tensor,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, None]:
    step = current_step.get()
    number, step.layer = step.layer, step.layer + 1
    site, layer = step.sites[number], step.kv[number]
    if site.order is not None:
        query, key = query[..., site.order], key[..., site.order]
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    if step.paging:
        step.paging.write(k, v, number, step.layout)
        if number == step.last_layer:
            raise Reached
        attend, parts = step.kernels.attend_parts, step.paging.parts
        outputs = [
            attend(q[:, :, rows], partial(parts, number, own), own, site.scoring)
            for rows, own in step.paging.groups(step.layout)
        ]
        return torch.cat(outputs, 1), None
    if number == step.last_layer:
        step.kernels.write(k, v, layer, step.layout)
        raise Reached
    return step.kernels.attend(q, k, v, layer, step.layout, site.scoring), None


AttentionInterface.register(ATTENTION, _attend)
