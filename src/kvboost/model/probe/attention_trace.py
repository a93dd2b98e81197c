"""Runs one sequence through a patched copy, and records its attention calls and its states."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from kvboost.kernels import AttentionParams, Layout, ReferenceKernels, Segment
from kvboost.model.layers.attention import ForwardContext, current_forward, padded, set_context
from kvboost.model.layers.rope import HostPositions, current_positions
from kvboost.step import StateRows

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
    is_latent: bool
    shares_with: int | None  # the earlier call whose KV it was given
    norm_weights: Sequence[Tensor]  # those of the module that are as wide as a head


@dataclass(frozen=True)
class _Mask:
    """A description that is passed in place of the attention mask.

    Some families give their sliding window only to the mask, and not to the attention function.
    """

    window: int | None
    is_causal: bool  # it masks nothing but the future and what lies outside the window
    is_chunked: bool

    def __getitem__(self, rows: Any) -> "_Mask":
        """Gemma 4 cuts the mask to the rows that need logits, which in a trace are all of them."""
        return self


@dataclass
class AttentionTrace:
    """The attention calls and the shapes of the states of one forward pass, and its logits."""

    calls: list[AttentionCall] = field(default_factory=list)
    states: list[tuple[int, ...]] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)  # of the calls; any that are given are used
    logits: Tensor = field(init=False)


class _TracingContext(ForwardContext):
    def next_states(self, *shape: int) -> Tensor:
        _current_trace.get().states.append(shape)
        return torch.zeros(1, *shape, dtype=torch.float32, device="cpu")


_current_trace: ContextVar[AttentionTrace] = ContextVar("current_trace")


def trace_attention(
    patched: Any, tokens: Tensor, start: int, length: int = 0, trace: AttentionTrace | None = None
) -> AttentionTrace:  # [1, rows]
    """Trace `tokens` at the positions from `start` on, with the RoPE scaling length `length`."""
    positions = torch.arange(start, start + tokens.shape[1])[None]
    host_positions = HostPositions(
        positions[0].numpy(), np.full(tokens.shape[1], length) if length else None
    )
    rows, trace = np.arange(tokens.shape[1]), trace or AttentionTrace()
    segment = Segment(rows, rows, state=StateRows(-1, np.full(len(rows), -1)))
    context = _TracingContext(ReferenceKernels(), (), (), Layout([segment], 1, tokens.device), ())
    with (
        set_context(_current_trace, trace),
        set_context(current_forward, context),
        set_context(current_positions, host_positions),
    ):
        trace.logits = patched(input_ids=tokens, position_ids=positions, use_cache=False).logits
    return trace


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    span, zero = local_size or 8, torch.zeros(1, 1, dtype=torch.long)
    rows = torch.tensor([[0], [1], [span - 1], [span], [2 * span + 1]])
    keys = torch.arange(2 * span + 3)[None]
    expected = (keys <= rows) & (rows - keys < (local_size or keys.numel()))
    with _PastTheEnd():
        actual = mask_function(zero, zero, rows, keys)
    slides = bool((actual == expected).all())
    is_chunked = bool(
        local_size and (actual == (keys <= rows) & (keys // span == rows // span)).all()
    )
    return _Mask(local_size, slides or is_chunked, is_chunked and not slides)


class _PastTheEnd(TorchFunctionMode):
    """Lets a mask look up rows beyond the traced ones, as if they were like the last.

    A multimodal model's mask looks up whether each row is text, and all that KVBoost serves are.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and args[0].ndim == 2:
            args = args[0], (args[1][0], args[1][1].clamp(max=args[0].shape[1] - 1))
        return func(*args, **kwargs or {})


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
    _, heads, rows, head_dim = key.shape
    if key.shape[:3] != value.shape[:3] or value.shape[3] > head_dim or head_dim % 2:
        raise Unsupported("its keys and values differ in shape")
    if rows != query.shape[2]:
        raise Unsupported("its keys and queries differ in number")
    scale, sinks = kwargs.get("scaling") or query.shape[3] ** -0.5, kwargs.get("s_aux")
    params = AttentionParams(
        float(scale), attention_mask.window, kwargs.get("softcap"), sinks, attention_mask.is_chunked
    )
    calls, latent = _current_trace.get().calls, getattr(module, "latent_heads", None)
    # The calls hold their tensors, so no two of them can be at one address by chance.
    shared = (
        n for n, x in enumerate(calls) if key[0].is_set_to(x.keys) and value[0].is_set_to(x.values)
    )
    norm_weights = [x for x in module.parameters() if x.shape == (head_dim,)]
    calls.append(
        AttentionCall(key[0], value[0], params, bool(latent), next(shared, None), norm_weights)
    )

    layout = Layout([Segment(np.arange(rows), np.arange(rows))], heads, key.device)
    attend, layer = ReferenceKernels().attend, key.new_empty(2, heads, rows, head_dim)
    if latent:
        out = latent.expand(attend(latent.absorb(query), key, key, layer, layout, params))
    else:
        out = attend(query, key, padded(value, head_dim), layer, layout, params)
        out = out[..., : value.shape[3]]
    if len(outputs := _current_trace.get().outputs) < len(calls):
        outputs.append(out)
    return outputs[len(calls) - 1].clone(), None


AttentionInterface.register(TRACING, _attend)
AttentionMaskInterface.register(TRACING, _mask)
