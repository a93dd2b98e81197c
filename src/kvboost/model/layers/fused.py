"""Replaces decoder layers with fused native calls, where a check shows identical results."""

import copy
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.cache.spec import KVCacheSpec
from kvboost.kernels import AttentionParams, Layout, Segment
from kvboost.kernels.dense import DenseLayer, DenseWeights, run_layers
from kvboost.kernels.native import NativeKernels
from kvboost.model.layers.attention import EarlyExit, ForwardContext, current_forward, set_context
from kvboost.model.layers.lora import current_adapters
from kvboost.model.spec import ModelSpec

PROBE_ROWS = 3


@torch.inference_mode()
def fuse_layers(
    patched: Any,
    spec: ModelSpec,
    variant: str,
    cache_spec: KVCacheSpec,
    load_layer: Callable[[int], None],
) -> int:
    """Fuse every layer that gives bit-identical output when fused, and return their number.

    `load_layer` makes a layer's weights readable, in case they are streamed.
    """
    generator, rows = torch.Generator().manual_seed(0), np.arange(PROBE_ROWS)
    angles = torch.empty(1, PROBE_ROWS, cache_spec.head_dim // 2, dtype=torch.float32)
    angles.uniform_(0, 6, generator=generator)
    rotation = angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)
    positions = torch.tensor(rows + spec.context_length - PROBE_ROWS)[None]
    kv = torch.zeros(
        (cache_spec.num_layers, 2, cache_spec.kv_heads, PROBE_ROWS, cache_spec.head_dim),
        dtype=cache_spec.dtype,
    )
    layout = Layout([Segment(rows, rows)], cache_spec.kv_heads, kv.device)
    native, layers = NativeKernels(variant), [patched.get_submodule(name) for name in spec.layers]

    def verified(index: int) -> DenseLayer | None:
        layer, attention_spec = layers[index], spec.attention_layers[index]
        hooked = any(
            module._forward_hooks or module._forward_pre_hooks for module in layer.modules()
        )
        if hooked or spec.chain_starts[index] is None or attention_spec.order is not None:
            return None
        load_layer(index)
        try:
            dense = DenseLayer(_dense_weights(layer, cache_spec.head_dim, attention_spec.params))
            x = torch.randn(
                1, PROBE_ROWS, dense.sizes.hidden, generator=generator, dtype=torch.float32
            )
            context = ForwardContext(native, kv, layout, spec.attention_layers, layer=index)
            with set_context(current_forward, context):
                expected = layer(x, position_embeddings=rotation, position_ids=positions)
            actual = run_layers(native, [dense], x, *rotation, kv[index, None], layout)
            return dense if torch.equal(actual, expected) else None
        except (AttributeError, KeyError, TypeError, ValueError):  # it is not a Llama-style layer
            return None

    fused = {n: dense for n in range(len(layers)) if (dense := verified(n))}
    # In a chain of fused layers with equal sizes, the first runs them all and the rest do nothing.
    for key, indices in groupby(
        range(len(layers)), lambda n: n in fused and (fused[n].sizes, spec.chain_starts[n])
    ):
        run = list(indices)
        for index in run if key else ():
            dense_run = [fused[n] for n in run] if index == run[0] else []
            layers[index].forward = _FusedForward(layers[index], native, dense_run)
    return len(fused)


def _dense_weights(layer: Any, head_dim: int, params: AttentionParams) -> DenseWeights:
    attention, mlp = layer.self_attn, layer.mlp
    linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    q, k, v, o, gate, up, down = (
        linear.forward.matrix for linear in (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    )
    first, second = layer.input_layernorm.forward, layer.post_attention_layernorm.forward
    norms = first.keywords["weight"], second.keywords["weight"]
    return DenseWeights(
        norms, first.keywords["epsilon"], q, k, v, o, gate, up, down, head_dim, params
    )


class _FusedForward:
    """The `forward` of a fused layer.

    A pass with offloaded KV or with an adapter runs the unfused modules, on the same weights.
    """

    def __init__(self, layer: Any, native: NativeKernels, layers: list[DenseLayer]) -> None:
        self._unfused, self._native, self._layers = copy.copy(layer).forward, native, layers

    def __call__(self, x: Tensor, **kwargs: Any) -> Any:
        if current_adapters.get() or current_forward.get().paging:
            return self._unfused(x, **kwargs)
        return self._run(x, kwargs["position_embeddings"]) if self._layers else x

    def _run(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        context, native, layers = current_forward.get(), self._native, self._layers
        first, end = context.layer, context.layer + len(layers)
        context.layer = end
        if context.exit_layer is not None and context.exit_layer < end:
            until_exit = layers[: context.exit_layer + 1 - first]
            kv = context.kv[first : context.exit_layer + 1]
            run_layers(native, until_exit, x, *rotation, kv, context.layout, only_kv=True)
            raise EarlyExit
        kv = context.kv[first:end]
        logit_rows = context.logit_rows if end == len(context.kv) else None
        x = run_layers(native, layers, x, *rotation, kv, context.layout, only_kv=bool(logit_rows))
        if logit_rows and logit_rows.layout:
            rows, cos, sin = (tensor[:, logit_rows.rows] for tensor in (x, *rotation))
            x[:, logit_rows.rows] = run_layers(
                native, layers[-1:], rows, cos, sin, kv[-1:], logit_rows.layout
            )
        return x
