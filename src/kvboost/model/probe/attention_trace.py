"""Runs one sequence through a patched copy, and records its attention calls."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvboost.kernels import AttentionParams, Layout, ReferenceKernels, Segment
from kvboost.model.layers.attention import set_context
from kvboost.model.layers.rope import HostPositions, current_positions

TRACING = "kvboost_tracing"
KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


class Unsupported(Exception):
    """The model cannot run on the batched runner. The message gives the reason."""


@dataclass(frozen=True)
class AttentionCall:
    """The keys, values and parameters that one layer passed to attention."""

    keys: Tensor  # [kv heads, rows, head_dim]
    values: Tensor
    params: AttentionParams


@dataclass(frozen=True)
class _Mask:
    """A description that is passed in place of the attention mask.

    Some families give their sliding window only to the mask, and not to the attention function.
    """

    window: int | None
    is_causal: bool  # it masks nothing but the future and what lies outside the window


@dataclass
class AttentionTrace:
    """The attention calls of one forward pass, in order, and its logits."""

    calls: list[AttentionCall] = field(default_factory=list)
    logits: Tensor = field(init=False)


_current_trace: ContextVar[AttentionTrace] = ContextVar("current_trace")


def trace_attention(
    patched: Any, tokens: Tensor, start: int, length: int = 0
) -> AttentionTrace:  # [1, rows]
    """Trace `tokens` at the positions from `start` on, with the RoPE scaling length `length`."""
    positions = torch.arange(start, start + tokens.shape[1])[None]
    host_positions = HostPositions(
        positions[0].numpy(), np.full(tokens.shape[1], length) if length else None
    )
    with (
        set_context(_current_trace, trace := AttentionTrace()),
        set_context(current_positions, host_positions),
    ):
        trace.logits = patched(input_ids=tokens, position_ids=positions, use_cache=False).logits
    return trace


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    span, zero = local_size or 8, torch.zeros(1, 1, dtype=torch.long)
    rows = torch.tensor([[0], [1], [span - 1], [span], [2 * span + 1]])
    keys = torch.arange(2 * span + 3)[None]
    expected = (keys <= rows) & (rows - keys < (local_size or keys.numel()))
    return _Mask(local_size, bool((mask_function(zero, zero, rows, keys) == expected).all()))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask) or not attention_mask.is_causal:
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    if unknown := {name for name, x in kwargs.items() if isinstance(x, Tensor)} - KNOWN_TENSORS:
        raise Unsupported(f"its attention takes an extra input, {min(unknown)}")
    if key.shape != value.shape or key.shape[2] != query.shape[2] or key.shape[3] % 2:
        raise Unsupported("its keys and values differ in shape")
    _, heads, rows, head_dim = key.shape
    scale, sinks = kwargs.get("scaling") or head_dim**-0.5, kwargs.get("s_aux")
    params = AttentionParams(float(scale), attention_mask.window, kwargs.get("softcap"), sinks)
    _current_trace.get().calls.append(AttentionCall(key[0], value[0], params))
    layout = Layout([Segment(np.arange(rows), np.arange(rows))], heads, key.device)
    layer = key.new_empty(2, heads, rows, head_dim)
    return ReferenceKernels().attend(query, key, value, layer, layout, params), None


AttentionInterface.register(TRACING, _attend)
AttentionMaskInterface.register(TRACING, _mask)
