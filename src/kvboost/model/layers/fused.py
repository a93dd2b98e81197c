"""Swaps a shadow's layers for one native call each, where that is proved to change no bit."""

import copy
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.cache.spec import KVCacheSpec
from kvboost.kernels import Layout, Scoring, Segment
from kvboost.kernels.dense import DenseLayer, DenseParts, run_layers
from kvboost.kernels.native import NativeKernels
from kvboost.model.layers.attention import Reached, Step, current_step, holding
from kvboost.model.layers.lora import current_adapters
from kvboost.model.spec import ModelSpec

PROBE_ROWS = 3


@torch.inference_mode()
def fuse_layers(
    shadow: Any,
    spec: ModelSpec,
    variant: str,
    cache_spec: KVCacheSpec,
    enter: Callable[[int], None],
) -> int:
    """Returns how many layers were fused. `enter` makes a layer's weights ready to be read."""
    chance, rows = torch.Generator().manual_seed(0), np.arange(PROBE_ROWS)
    angles = torch.empty(1, PROBE_ROWS, cache_spec.head_dim // 2, dtype=torch.float32)
    angles.uniform_(0, 6, generator=chance)
    turn = angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)
    positions = torch.tensor(rows + spec.context_length - PROBE_ROWS)[None]
    kv = torch.zeros(
        (cache_spec.num_layers, 2, cache_spec.kv_heads, PROBE_ROWS, cache_spec.head_dim),
        dtype=cache_spec.dtype,
    )
    layout = Layout([Segment(rows, rows)], cache_spec.kv_heads, kv.device)
    native, layers = NativeKernels(variant), [shadow.get_submodule(name) for name in spec.layers]

    def proved(number: int) -> DenseLayer | None:
        layer, site = layers[number], spec.sites[number]
        hooked = any(each._forward_hooks or each._forward_pre_hooks for each in layer.modules())
        if hooked or spec.chains[number] is None or site.order is not None:
            return None
        enter(number)
        try:
            dense = DenseLayer(_parts(layer, cache_spec.head_dim, site.scoring))
            x = torch.randn(
                1, PROBE_ROWS, dense.sizes.hidden, generator=chance, dtype=torch.float32
            )
            with holding(current_step, Step(native, kv, layout, spec.sites, layer=number)):
                expected = layer(x, position_embeddings=turn, position_ids=positions)
            given = run_layers(native, [dense], x, *turn, kv[number, None], layout)
            return dense if torch.equal(given, expected) else None
        except (AttributeError, KeyError, TypeError, ValueError):  # it is made of other modules
            return None

    fused = {n: dense for n in range(len(layers)) if (dense := proved(n))}
    # The first of some like layers in a row runs them all.
    for like, own in groupby(
        range(len(layers)), lambda n: n in fused and (fused[n].sizes, spec.chains[n])
    ):
        run = list(own)
        for number in run if like else ():
            dense_run = [fused[n] for n in run] if number == run[0] else []
            layers[number].forward = _Fused(layers[number], native, dense_run)
    return len(fused)


def _parts(layer: Any, width: int, scoring: Scoring) -> DenseParts:
    attention, mlp = layer.self_attn, layer.mlp
    linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    q, k, v, o, gate, up, down = (
        each.forward.matrix for each in (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    )
    first, second = layer.input_layernorm.forward, layer.post_attention_layernorm.forward
    norms = first.keywords["weight"], second.keywords["weight"]
    return DenseParts(norms, first.keywords["epsilon"], q, k, v, o, gate, up, down, width, scoring)


class _Fused:
    """A paged step, or one with an adapter, goes through the modules, on the same weights."""

    def __init__(self, layer: Any, native: NativeKernels, layers: list[DenseLayer]) -> None:
        self._modules, self._native, self._layers = copy.copy(layer).forward, native, layers

    def __call__(self, x: Tensor, **named: Any) -> Any:
        if current_adapters.get() or current_step.get().paging:
            return self._modules(x, **named)
        return self._run(x, named["position_embeddings"]) if self._layers else x

    def _run(self, x: Tensor, turn: tuple[Tensor, Tensor]) -> Tensor:
        step, native, layers = current_step.get(), self._native, self._layers
        first, end = step.layer, step.layer + len(layers)
        step.layer = end
        if step.last_layer is not None and step.last_layer < end:
            own, kv = layers[: step.last_layer + 1 - first], step.kv[first : step.last_layer + 1]
            run_layers(native, own, x, *turn, kv, step.layout, only_kv=True)
            raise Reached
        kv, final = step.kv[first:end], step.final if end == len(step.kv) else None
        x = run_layers(native, layers, x, *turn, kv, step.layout, only_kv=bool(final))
        if final and final.layout:
            rows, cos, sin = (each[:, final.rows] for each in (x, *turn))
            x[:, final.rows] = run_layers(
                native, layers[-1:], rows, cos, sin, kv[-1:], final.layout
            )
        return x
