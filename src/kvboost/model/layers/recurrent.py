"""Runs a model's recurrent layers on the kernels, with their state in the pool.

Every family's modules in `transformers` reach their convolution and their recurrence through a few
functions of the same names. A patched module keeps its own code, and calls these in their place.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor
from transformers.activations import ACT2FN

from kvboost.kernels import Activation, RecurrenceParams
from kvboost.model.layers.attention import current_forward


def recurrent_forward(patched: Any) -> Callable[..., Any] | None:
    """Return a `forward` for a module that has recurrent state, or None for any other module."""
    function = _rebound(type(patched).forward)
    return function and MethodType(function, patched)


def taps_of(conv1d: Any) -> Tensor:  # [taps, channels]
    """Return the weights of a patched depthwise convolution, in the layout of the kernels."""
    if "taps" not in vars(conv1d):
        vars(conv1d)["taps"] = conv1d.weight.squeeze(1).T.contiguous()
    return conv1d.taps  # type: ignore[no-any-return]


@cache
def _rebound(forward: Any) -> Any:
    """Return a copy of a function that sees `REPLACEMENTS` among its globals, if it calls any."""
    function = inspect.unwrap(forward)
    if not REPLACEMENTS.keys() & set(getattr(getattr(function, "__code__", None), "co_names", ())):
        return None
    names, code = function.__globals__ | REPLACEMENTS, function.__code__
    copy = FunctionType(code, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _convolution(
    conv1d: Any, x: Tensor, cache: None, layer_idx: int, activation: str | None = None, **_: Any
) -> Tensor:  # [1, channels, rows]
    context, weight = current_forward.get(), taps_of(conv1d)
    states, has_silu = context.next_states(len(weight) - 1, x.shape[1]), activation == "silu"
    out = context.kernels.convolve(x[0].T, weight, conv1d.bias, has_silu, states, context.layout)
    return (out if has_silu or not activation else ACT2FN[activation](out)).T[None]


def _gated_delta_rule(
    q: Tensor,  # [1, rows, key heads, key_dim]
    k: Tensor,
    v: Tensor,  # [1, rows, heads, value_dim]
    g: Tensor,  # [1, rows, heads]
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    params = RecurrenceParams(
        k.shape[3] ** -0.5, delta_rule=True, normalizes=use_qk_l2norm_in_kernel
    )
    return _recur(q[0], k[0], v[0], g[0], beta[0], params)[None], None


def _mamba2(
    module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any
) -> Tensor:  # [1, rows, heads * head_dim]
    """Run Mamba-2's scan, which is linear attention with C for queries and B for keys."""
    rows, kernels = x.shape[1], current_forward.get().kernels
    step = kernels.activate(dt[0] + module.dt_bias, Activation.SOFTPLUS)
    step = step.clamp(*module.time_step_limit)
    q, k = (each.reshape(rows, module.n_groups, -1) for each in (c, b))
    v, params = x.reshape(rows, module.num_heads, -1), RecurrenceParams(1, False, False)
    out = _recur(q, k, v, -module.A_log.exp() * step, step, params)
    return out.addcmul(module.D[:, None], v).view(1, rows, -1)


def _recur(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, params: RecurrenceParams
) -> Tensor:
    context = current_forward.get()
    states = context.next_states(v.shape[1], k.shape[2], v.shape[2])
    return context.kernels.recur(q, k, v, log_decay, beta, params, states, context.layout)


REPLACEMENTS = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_scan_forward": _mamba2,
}
