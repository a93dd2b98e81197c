"""A fused dense decoder layer, run as one native call. Its reference is the model's own layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kvboost.kernels import _native
from kvboost.kernels.layout import Layout
from kvboost.kernels.native import (
    UNPARTITIONED,
    NativeKernels,
    attention_fields,
    dense_rows,
    layout_fields,
    matrix_fields,
)
from kvboost.kernels.reference import AttentionParams, Matrix


@dataclass(frozen=True)
class DenseWeights:
    """The weights of a Llama-style decoder layer.

    The layer is RMS norm, RoPE attention, RMS norm and a SiLU-gated MLP, with two residuals.
    """

    norms: tuple[Tensor, Tensor]
    epsilon: float
    q: Matrix
    k: Matrix
    v: Matrix
    o: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    head_dim: int
    params: AttentionParams


class _Sizes(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    # `narrow` and `wide` are the floats per row of the two scratch buffers.
    narrow: int
    wide: int


class DenseLayer:
    """One layer's weights, as arguments of the fused kernel.

    Raises `ValueError` if their shapes or formats are inconsistent.
    """

    def __init__(self, weights: DenseWeights) -> None:
        w, hidden = weights, weights.q.inputs
        widths = {m.inputs for m in (w.k, w.v, w.gate, w.up)} | {w.o.outputs, w.down.outputs}
        if (
            widths | {len(norm) for norm in w.norms} != {hidden}
            or (w.q.outputs, w.k.outputs) != (w.o.inputs, w.v.outputs)
            or {w.gate.outputs, w.up.outputs} != {w.down.inputs}
            or w.q.outputs % w.head_dim
            or w.k.outputs % w.head_dim
        ):
            raise ValueError("the layer's matrices have inconsistent shapes")
        if any(len({m.weight.dtype for m in ms}) > 1 for ms in ((w.q, w.k, w.v), (w.gate, w.up))):
            raise ValueError("matrices that share an input must all be quantized, or of one dtype")
        # These references keep alive the memory whose addresses C is given.
        self._norms = [dense_rows(norm, hidden) for norm in w.norms]
        self._matrices = w.q, w.k, w.v, w.o, w.gate, w.up, w.down
        self._params = w.params
        self.weight_fields = (
            *(norm.data_ptr() for norm in self._norms),
            w.epsilon,
            *(field for matrix in self._matrices for field in matrix_fields(matrix)),
        )
        self.trailing_fields = (
            *attention_fields(w.params, w.q.outputs // w.head_dim),
            *UNPARTITIONED,
        )
        widest = max(w.q.columns + 2 * w.k.columns, w.o.columns, 2 * w.gate.columns)
        scratch = max(w.q.columns, w.down.columns), widest
        heads = w.q.outputs // w.head_dim, w.k.outputs // w.head_dim
        self.sizes = _Sizes(hidden, *heads, w.head_dim, *scratch)


def run_layers(
    native: NativeKernels,
    layers: Sequence[DenseLayer],
    x: Tensor,  # [1, rows, hidden]
    cos: Tensor,  # [1, rows, head_dim]
    sin: Tensor,
    kv: Tensor,  # [layers, 2, kv heads, slots, head_dim]
    layout: Layout,
    *,
    only_kv: bool = False,
) -> Tensor:
    """Run consecutive fused layers, write their KV, and return the hidden states.

    With `only_kv` the last layer stops once its KV is written, and its input is returned.

    Arguments are checked once for all layers: each layer's weights flush the CPU caches, which
    makes Python between layers slow.
    """
    rows, sizes = layout.rows, layers[0].sizes
    x = dense_rows(x, sizes.hidden).clone()
    cos, sin = dense_rows(cos, sizes.head_dim), dense_rows(sin, sizes.head_dim)
    if not x.shape[:-1] == cos.shape[:-1] == sin.shape[:-1] == (1, rows):
        raise ValueError(f"{x.shape} and {cos.shape} do not match the layout's {rows} rows")
    matches = kv.dim() == 5 and kv.shape[::2] == (len(layers), sizes.kv_heads, sizes.head_dim)
    if not matches or any(layer.sizes != sizes for layer in layers):
        raise ValueError(f"a pool of {kv.shape} does not match these {len(layers)} layers")
    scratch = native.scratch(rows * (sizes.narrow + sizes.wide))
    leading_fields = (
        *(native.variant, native.threads, x.data_ptr(), cos.data_ptr(), sin.data_ptr()),
        *(scratch, scratch + 4 * rows * sizes.narrow),
    )
    shared_fields = layout_fields(kv, layout, sizes.heads)
    start, layer_bytes = kv.data_ptr(), kv.nbytes // len(layers)
    for index, layer in enumerate(layers):
        stops_at_kv, keys = only_kv and index == len(layers) - 1, start + index * layer_bytes
        _native.dense(
            *leading_fields,
            stops_at_kv,
            *layer.weight_fields,
            keys,
            keys + layer_bytes // 2,
            *shared_fields,
            *layer.trailing_fields,
        )
    return x
