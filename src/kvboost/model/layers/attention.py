"""The attention function that the patched copy calls, and the context of the forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from kvboost.cache.paging import Paging
from kvboost.cache.windows import SlotMap
from kvboost.kernels import AttentionParams, Layout, ReferenceKernels

ATTENTION = "kvboost"


class EarlyExit(Exception):
    """Raised to leave the model's loop over layers once the exit layer has written its KV."""


@dataclass(frozen=True)
class AttentionLayerSpec:
    """One attention call of a forward pass."""

    params: AttentionParams
    kv_layer: int  # the layer of the pool that it attends to
    owns_kv: bool  # False if an earlier call writes that layer
    value_dim: int  # values that are narrower than the keys are padded in the pool
    # The permutation that brings query and key channels into the pool's order, or None if they are
    # in it already. In that order RoPE pairs channel i with channel i + pairs, so one kernel moves
    # the keys of every model. Permuting both changes no attention score.
    order: Tensor | None = None
    # The weight of a norm that follows RoPE. It moves from the keys to the queries, which changes
    # no score either, so that the pool's keys can be rotated.
    key_scale: Tensor | None = None


@dataclass(frozen=True)
class LogitRows:
    """The rows that need logits. For all other rows the last layer only has to write KV."""

    rows: list[int]
    layout: Layout | None  # of these rows alone; None if there are none


@dataclass
class ForwardContext:
    """The state of one forward pass, which attention reads from `current_forward`."""

    kernels: ReferenceKernels
    kv: Sequence[Tensor]  # for each layer of the pool: [planes, kv heads, slots, head_dim]
    states: Sequence[Tensor]  # for each convolution or recurrence: [state slots, ...]
    layout: Layout
    attention_layers: Sequence[AttentionLayerSpec]
    exit_layer: int | None = None  # the pass exits early once this layer has written its KV
    logit_rows: LogitRows | None = None  # None runs the last layer on every row
    layer: int = 0  # the index of the next attention call
    state: int = 0  # the index of the next convolution or recurrence
    tiles: Sequence[tuple[slice, Layout]] = ()  # if set, each layer runs one tile of rows at a time
    paging: Paging | None = None  # set if the pool is offloaded from the compute device
    slot_maps: Sequence[SlotMap | None] = ()  # for each layer of the pool
    _mapped: dict[tuple[Layout, SlotMap], Layout] = field(default_factory=dict)

    def physical(self, layout: Layout, kv_layer: int) -> Layout:
        """Return `layout` with the slots that index a layer of the pool."""
        if not self.slot_maps or not (slot_map := self.slot_maps[kv_layer]):
            return layout
        if (key := (layout, slot_map)) not in self._mapped:
            self._mapped[key] = layout.over([*map(slot_map.table_of, layout.segments)])
        return self._mapped[key]

    def next_states(self, *shape: int) -> Tensor:
        """Return the state slots of the next convolution or recurrence, whose state has `shape`."""
        self.state += 1
        return self.states[self.state - 1]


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
    spec, latent = context.attention_layers[index], getattr(module, "latent_heads", None)
    q = _dense(latent.absorb(query) if latent else query)
    if spec.key_scale is not None:
        q, key = q * spec.key_scale, key / spec.key_scale if spec.owns_kv else key
    q, k, v = q if spec.order is None else q[..., spec.order], None, None
    if spec.owns_kv:
        k = _dense(key if spec.order is None else key[..., spec.order])
        v = k if latent else _dense(padded(value, k.shape[-1]))
    out = _attend_from_pool(context, spec, q, k, v, exits=index == context.exit_layer)
    return latent.expand(out) if latent else out[..., : spec.value_dim], None


def _attend_from_pool(
    context: ForwardContext,
    spec: AttentionLayerSpec,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    exits: bool,
) -> Tensor:
    kernels, paging, layer = context.kernels, context.paging, context.kv[spec.kv_layer]
    physical = context.physical(context.layout, spec.kv_layer)
    if not paging and not exits:
        return kernels.attend(q, k, v, layer, physical, spec.params)
    if k is not None and v is not None:
        if paging:
            paging.write(k, v, spec.kv_layer, context.layout)
        else:
            kernels.write(k, v, layer, physical)
    if exits or not paging:
        raise EarlyExit
    parts = partial(paging.parts, spec.kv_layer)
    outputs = [
        kernels.attend_parts(q[:, :, rows], partial(parts, layout), layout, spec.params)
        for rows, layout in paging.groups(context.layout)
    ]
    return torch.cat(outputs, 1)


def padded(values: Tensor, width: int) -> Tensor:
    """Return the values with zeros after each head's channels, up to `width`."""
    missing = width - values.shape[-1]
    return functional.pad(values, (0, missing)) if missing else values


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


AttentionInterface.register(ATTENTION, _attend)
