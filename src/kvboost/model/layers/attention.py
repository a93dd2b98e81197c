"""The attention function that the patched copy calls, and the context of the forward pass."""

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
from kvboost.kernels import AttentionParams, Layout, ReferenceKernels

ATTENTION = "kvboost"


class EarlyExit(Exception):
    """Raised to leave the model's loop over layers once the exit layer has written its KV."""


@dataclass(frozen=True)
class AttentionLayerSpec:
    """One attention call of a forward pass, which owns one layer of the KV pool."""

    params: AttentionParams
    # The permutation that brings query and key channels into the pool's order, or None if they are
    # in it already. In that order RoPE pairs channel i with channel i + pairs, so one kernel moves
    # the keys of every model. Permuting both changes no attention score.
    order: Tensor | None = None


@dataclass(frozen=True)
class LogitRows:
    """The rows that need logits. For all other rows the last layer only has to write KV."""

    rows: list[int]
    layout: Layout | None  # of these rows alone; None if there are none


@dataclass
class ForwardContext:
    """The state of one forward pass, which attention reads from `current_forward`."""

    kernels: ReferenceKernels
    kv: Tensor  # [layers, 2, kv heads, slots, head_dim]
    layout: Layout
    attention_layers: Sequence[AttentionLayerSpec]
    exit_layer: int | None = None  # the pass exits early once this layer has written its KV
    logit_rows: LogitRows | None = None  # None runs the last layer on every row
    layer: int = 0  # the index of the next attention call
    tiles: Sequence[tuple[slice, Layout]] = ()  # if set, each layer runs one tile of rows at a time
    paging: Paging | None = None  # set if the pool is offloaded from the compute device


# This is not a keyword argument, because some model families do not pass those down.
current_forward: ContextVar[ForwardContext] = ContextVar("current_forward")


@contextmanager
def set_context(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Set a context variable for the duration of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, rows, head_dim]
    key: Tensor,  # [1, kv heads, rows, head_dim]
    value: Tensor,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, None]:
    """Write the rows' KV and attend from the pool, as a `transformers` attention function."""
    context = current_forward.get()
    index, context.layer = context.layer, context.layer + 1
    attention_spec, layer = context.attention_layers[index], context.kv[index]
    if attention_spec.order is not None:
        query, key = query[..., attention_spec.order], key[..., attention_spec.order]
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    if context.paging:
        context.paging.write(k, v, index, context.layout)
        if index == context.exit_layer:
            raise EarlyExit
        attend, parts = context.kernels.attend_parts, context.paging.parts
        outputs = [
            attend(q[:, :, rows], partial(parts, index, layout), layout, attention_spec.params)
            for rows, layout in context.paging.groups(context.layout)
        ]
        return torch.cat(outputs, 1), None
    if index == context.exit_layer:
        context.kernels.write(k, v, layer, context.layout)
        raise EarlyExit
    return context.kernels.attend(q, k, v, layer, context.layout, attention_spec.params), None


AttentionInterface.register(ATTENTION, _attend)
