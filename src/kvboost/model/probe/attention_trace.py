"""Runs one text through a shadow, and notes what its modules ask of attention."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvboost.kernels import Layout, ReferenceKernels, Scoring, Segment
from kvboost.model.layers.attention import holding
from kvboost.model.layers.rope import Places, current_places

LISTENING = "kvboost_listening"
KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


class Unsupported(Exception):
    """The model cannot run as packed rows over the pool. The text says why."""


@dataclass(frozen=True)
class Call:
    keys: Tensor  # [kv heads, rows, width]
    values: Tensor
    scoring: Scoring


@dataclass(frozen=True)
class _Mask:
    """Travels in place of a mask, since some families tell attention of no window."""

    window: int | None
    is_plain: bool


@dataclass
class Heard:
    calls: list[Call] = field(default_factory=list)
    logits: Tensor = field(init=False)


_heard: ContextVar[Heard] = ContextVar("heard")


def listen(shadow: Any, tokens: Tensor, start: int, length: int = 0) -> Heard:  # [1, rows]
    """`length` is that of the text for which rotation is scaled."""
    positions = torch.arange(start, start + tokens.shape[1])[None]
    places = Places(positions[0].numpy(), np.full(tokens.shape[1], length) if length else None)
    with holding(_heard, heard := Heard()), holding(current_places, places):
        heard.logits = shadow(input_ids=tokens, position_ids=positions, use_cache=False).logits
    return heard


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    span, zero = local_size or 8, torch.zeros(1, 1, dtype=torch.long)
    rows = torch.tensor([[0], [1], [span - 1], [span], [2 * span + 1]])
    keys = torch.arange(2 * span + 3)[None]
    expected = (keys <= rows) & (rows - keys < (local_size or keys.numel()))
    return _Mask(local_size, bool((mask_function(zero, zero, rows, keys) == expected).all()))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **named: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask) or not attention_mask.is_plain:
        raise Unsupported("its attention is masked by more than order and a window")
    if more := {name for name, x in named.items() if isinstance(x, Tensor)} - KNOWN_TENSORS:
        raise Unsupported(f"its attention takes {min(more)}")
    if key.shape != value.shape or key.shape[2] != query.shape[2] or key.shape[3] % 2:
        raise Unsupported("its keys and values differ in shape")
    _, heads, rows, width = key.shape
    scale, sinks = named.get("scaling") or width**-0.5, named.get("s_aux")
    scoring = Scoring(float(scale), attention_mask.window, named.get("softcap"), sinks)
    _heard.get().calls.append(Call(key[0], value[0], scoring))
    layout = Layout([Segment(np.arange(rows), np.arange(rows))], heads, key.device)
    layer = key.new_empty(2, heads, rows, width)
    return ReferenceKernels().attend(query, key, value, layer, layout, scoring), None


AttentionInterface.register(LISTENING, _attend)
AttentionMaskInterface.register(LISTENING, _mask)
