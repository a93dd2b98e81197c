"""Reads a patched decoder layer as the parts of a fused one, by the usual names of its modules.

This is only a guess. `fused.py` keeps it if it gives the same result as the layer itself.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvboost.cache.spec import AttentionSpec
from kvboost.kernels import Matrix
from kvboost.kernels.layer_parts import MLP, AttentionMixer, DeltaMixer, FusedLayer, Norm
from kvboost.model.layers.attention import AttentionLayerSpec
from kvboost.model.layers.recurrent import taps_of

Rest = Callable[[Tensor], Tensor]  # the part of a layer that runs through its modules


def attention_mixer(layer: Any, spec: AttentionLayerSpec, kv: AttentionSpec) -> AttentionMixer:
    module = layer.self_attn
    if spec.order is not None or spec.key_scale is not None or kv.is_latent:
        raise ValueError("the pool has these keys in another form than the model")
    k = _matrix(module.k_proj) if spec.owns_kv else None
    # Some layers of Gemma 4 have one projection for their keys and their values.
    v = k and (_matrix(module.v_proj) if module.v_proj else k)
    q_norm, k_norm, v_norm = (_norm(module, f"{x}_norm") for x in "qkv")
    q, o = _matrix(module.q_proj), _matrix(module.o_proj)
    return AttentionMixer(q, k, v, o, kv.kv_heads, kv.head_dim, spec.params, q_norm, k_norm, v_norm)


def delta_mixer(layer: Any) -> DeltaMixer:
    module = layer.linear_attn
    return DeltaMixer(
        qkv=_matrix(module.in_proj_qkv),
        z=_matrix(module.in_proj_z),
        beta=_matrix(module.in_proj_b),
        alpha=_matrix(module.in_proj_a),
        out=_matrix(module.out_proj),
        taps=taps_of(module.conv1d),
        decay_rate=-module.A_log.exp(),
        decay_bias=module.dt_bias,
        norm=Norm(module.norm.forward.weight, module.norm.forward.epsilon),
        key_heads=module.num_k_heads,
        key_dim=module.head_k_dim,
        is_tiled=module.out_proj.forward.input_order is not None,
    )


def fused_layer(
    layer: Any, mixer: AttentionMixer | DeltaMixer, layer_type: type[FusedLayer]
) -> tuple[FusedLayer, Rest | None]:
    """Return the fused layer, and the rest of it if its MLP is a mixture of experts."""
    before, second = _norm(layer, "input_layernorm"), _norm(layer, "post_attention_layernorm")
    if not hasattr(layer.mlp, "gate_proj"):
        mlp, norm = layer.mlp, layer.post_attention_layernorm
        return layer_type(mixer, before), lambda x: x + mlp(norm(x))
    # Where the MLP's output is normalized, as in Gemma and OLMo 2, so is the mixer's.
    if after_mlp := _norm(layer, "post_feedforward_layernorm"):
        after, before_mlp = second, _norm(layer, "pre_feedforward_layernorm")
    else:
        after, before_mlp = None, second
    gate, up, down = (_matrix(getattr(layer.mlp, f"{x}_proj")) for x in ("gate", "up", "down"))
    mlp = MLP(gate, up, down, layer.mlp.act_fn.forward.kind, before_mlp, after_mlp)
    scale = float(getattr(layer, "layer_scalar", 1))
    return layer_type(mixer, before, after, mlp, _layer_input_mlp(layer), scale), None


def _layer_input_mlp(layer: Any) -> MLP | None:
    if not hasattr(layer, "per_layer_input_gate"):
        return None
    gate, down = _matrix(layer.per_layer_input_gate), _matrix(layer.per_layer_projection)
    after = _norm(layer, "post_per_layer_input_norm")
    return MLP(gate, None, down, layer.act_fn.forward.kind, after=after)


def _matrix(module: Any) -> Matrix:
    return module.forward.matrix  # type: ignore[no-any-return]


def _norm(parent: Any, name: str) -> Norm | None:
    module = getattr(parent, name, None)
    return module and Norm(module.forward.weight, module.forward.epsilon)
