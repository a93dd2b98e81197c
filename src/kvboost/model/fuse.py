"""Swaps a shadow's layers for one native call each, where that is proved to change no bit."""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.kernels import Layout, Segment
from kvboost.kernels.dense import DenseLayer, DenseParts, run_layers
from kvboost.kernels.native import Native
from kvboost.kv import Shape
from kvboost.model.attention import Reached, Step, current_step

PROBE_ROWS = 3


class _Listening(Native):
    """Notes the scale and the window that the model's own attention module asks for."""

    asked: tuple[float, int | None]

    def attend(self, *arguments: Any) -> Tensor:
        self.asked = arguments[-2:]
        return super().attend(*arguments)


@torch.inference_mode()
def fuse_layers(shadow: Any, variant: str, shape: Shape) -> int:
    """Returns how many layers were fused. The others keep running through their modules."""
    chance, rows = torch.Generator().manual_seed(0), np.arange(PROBE_ROWS)
    x = torch.randn(1, PROBE_ROWS, shadow.config.hidden_size, generator=chance, dtype=torch.float32)
    angles = x.new_empty(1, PROBE_ROWS, shape.width // 2).uniform_(0, 6, generator=chance)
    turn = angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)
    kv = x.new_zeros((shape.layers, 2, shape.heads, PROBE_ROWS, shape.width), dtype=shape.dtype)
    layout = Layout([Segment(rows, rows)], shape.heads, x.device)
    native, listening, layers = Native(variant), _Listening(variant), shadow.model.layers

    def proved(number: int) -> DenseLayer | None:
        layer = layers[number]
        if any(each._forward_hooks or each._forward_pre_hooks for each in layer.modules()):
            return None
        expected = layer(x, position_embeddings=turn)
        try:
            dense = DenseLayer(_parts(layer, shape.width, *listening.asked))
        except (AttributeError, ValueError):  # it is made of other modules
            return None
        if not torch.equal(
            run_layers(native, [dense], x, *turn, kv[number, None], layout), expected
        ):
            return None
        vars(layer).update(forward=_passes, _modules={})
        return dense

    with Step(listening, kv, layout).entered():
        fused = {n: dense for n in range(len(layers)) if (dense := proved(n))}
    # The first of some like layers in a row runs them all. The families that are served give
    # every layer the same rotation.
    for sizes, own in groupby(range(len(layers)), lambda n: n in fused and fused[n].sizes):
        if sizes:
            run = list(own)
            layers[run[0]].forward = _forward(native, [fused[n] for n in run], run[0])
    return len(fused)


def _parts(layer: Any, width: int, scale: float, window: int | None) -> DenseParts:
    attention, mlp = layer.self_attn, layer.mlp
    linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    q, k, v, o, gate, up, down = (
        each.forward.keywords["matrix"]
        for each in (*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    )
    first, second = layer.input_layernorm, layer.post_attention_layernorm
    norms = first.forward.keywords["weight"], second.forward.keywords["weight"]
    epsilon = first.variance_epsilon
    return DenseParts(norms, epsilon, q, k, v, o, gate, up, down, width, scale, window)


def _passes(x: Tensor, **_: Any) -> Tensor:
    return x


def _forward(native: Native, layers: list[DenseLayer], first: int) -> Any:
    def forward(x: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        step, end = current_step.get(), first + len(layers)
        if step.last_layer is not None and step.last_layer < end:
            own, kv = layers[: step.last_layer + 1 - first], step.kv[first : step.last_layer + 1]
            run_layers(native, own, x, *position_embeddings, kv, step.layout, only_kv=True)
            raise Reached
        kv, final = step.kv[first:end], step.final if end == len(step.kv) else None
        x = run_layers(
            native, layers, x, *position_embeddings, kv, step.layout, only_kv=bool(final)
        )
        if final and final.layout:
            rows, cos, sin = (each[:, final.rows] for each in (x, *position_embeddings))
            x[:, final.rows] = run_layers(
                native, layers[-1:], rows, cos, sin, kv[-1:], final.layout
            )
        return x

    return forward
