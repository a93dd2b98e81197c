"""Swaps a shadow's layers for one native call each, where that is proved to change no bit."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.kernels import Layout, Segment
from kvboost.kernels.dense import DenseLayer, DenseParts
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
    native, listening = Native(variant), _Listening(variant)

    fused = 0
    with Step(listening, kv, layout).entered():
        for number, layer in enumerate(shadow.model.layers):
            if any(each._forward_hooks or each._forward_pre_hooks for each in layer.modules()):
                continue
            expected = layer(x, position_embeddings=turn)
            try:
                dense = DenseLayer(native, _parts(layer, shape.width, *listening.asked))
            except ValueError:
                continue
            if torch.equal(dense(x, *turn, kv[number], layout), expected):
                vars(layer).update(forward=_forward(dense, number, shape.layers), _modules={})
                fused += 1
    return fused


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


def _forward(dense: DenseLayer, number: int, layers: int) -> Any:
    def forward(x: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        step = current_step.get()
        stops, final = number == step.last_layer, step.final if number == layers - 1 else None
        inputs, kv = (x, *position_embeddings), step.kv[number]
        out = dense(*inputs, kv, step.layout, only_kv=stops or bool(final))
        if stops:
            raise Reached
        if final and final.layout:
            rows, cos, sin = (each[:, final.rows] for each in inputs)
            out[:, final.rows] = dense(rows, cos, sin, kv, final.layout)
        return out

    return forward
