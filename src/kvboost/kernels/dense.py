"""A whole decoder layer as one native call. Its twin is the model's own layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvboost.kernels import _native
from kvboost.kernels.layout import Layout
from kvboost.kernels.native import (
    WHOLE,
    NativeKernels,
    dense_rows,
    layout_fields,
    matrix_fields,
    scoring_fields,
)
from kvboost.kernels.reference import Matrix, Scoring


@dataclass(frozen=True)
class DenseParts:
    """RMS norm, rotary attention, RMS norm and a SiLU-gated feed-forward, with two residuals."""

    norms: tuple[Tensor, Tensor]
    epsilon: float
    q: Matrix
    k: Matrix
    v: Matrix
    o: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    width: int  # of a head
    scoring: Scoring


class _Sizes(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    width: int
    narrow: int  # floats of scratch for a row, as is `wide`
    wide: int


class DenseLayer:
    """Raises `ValueError` if the parts do not fit together."""

    def __init__(self, parts: DenseParts) -> None:
        p, hidden = parts, parts.q.inputs
        widths = {m.inputs for m in (p.k, p.v, p.gate, p.up)} | {p.o.outputs, p.down.outputs}
        if (
            widths | {len(norm) for norm in p.norms} != {hidden}
            or (p.q.outputs, p.k.outputs) != (p.o.inputs, p.v.outputs)
            or {p.gate.outputs, p.up.outputs} != {p.down.inputs}
            or p.q.outputs % p.width
            or p.k.outputs % p.width
        ):
            raise ValueError("the layer's matrices do not fit together")
        # C is given the addresses of these.
        self._norms = [dense_rows(norm, hidden) for norm in p.norms]
        self._matrices = [_joined(p.q, p.k, p.v), p.o, _joined(p.gate, p.up), p.down]
        self._scoring = p.scoring
        self.weight_fields = (
            *(norm.data_ptr() for norm in self._norms),
            p.epsilon,
            *(field for matrix in self._matrices for field in matrix_fields(matrix)),
        )
        self.last_fields = *scoring_fields(p.scoring, p.q.outputs // p.width), *WHOLE
        scratch = max(p.q.columns, p.down.columns), max(each.columns for each in self._matrices)
        heads = p.q.outputs // p.width, p.k.outputs // p.width
        self.sizes = _Sizes(hidden, *heads, p.width, *scratch)


def run_layers(
    native: NativeKernels,
    layers: Sequence[DenseLayer],
    x: Tensor,  # [1, rows, hidden]
    cos: Tensor,  # [1, rows, width]
    sin: Tensor,
    kv: Tensor,  # [layers, 2, kv heads, slots, width]
    layout: Layout,
    *,
    only_kv: bool = False,
) -> Tensor:
    """With `only_kv` the last layer stops once its KV is written, and its input is returned.

    All is checked once, here: a layer's weights sweep the caches, so Python between layers is slow.
    """
    rows, sizes = layout.rows, layers[0].sizes
    x = dense_rows(x, sizes.hidden).clone()
    cos, sin = dense_rows(cos, sizes.width), dense_rows(sin, sizes.width)
    if not x.shape[:-1] == cos.shape[:-1] == sin.shape[:-1] == (1, rows):
        raise ValueError(f"{x.shape} and {cos.shape} are not the layout's {rows} rows")
    fits = kv.dim() == 5 and kv.shape[::2] == (len(layers), sizes.kv_heads, sizes.width)
    if not fits or any(layer.sizes != sizes for layer in layers):
        raise ValueError(f"a pool of {kv.shape} is not that of these {len(layers)} layers")
    scratch = native.scratch(rows * (sizes.narrow + sizes.wide))
    first = (
        *(native.variant, native.threads, x.data_ptr(), cos.data_ptr(), sin.data_ptr()),
        *(scratch, scratch + 4 * rows * sizes.narrow),
    )
    shared = layout_fields(kv, layout, sizes.heads)
    start, size = kv.data_ptr(), kv.nbytes // len(layers)
    for number, layer in enumerate(layers):
        stops, keys = only_kv and number == len(layers) - 1, start + number * size
        _native.dense(
            *first, stops, *layer.weight_fields, keys, keys + size // 2, *shared, *layer.last_fields
        )
    return x


def _joined(*matrices: Matrix) -> Matrix:
    """As one, each with its padding. They must lie end to end in memory."""
    first = matrices[0].weight
    if len({(m.weight.dtype, m.weight.shape[1:], m.code, m.bias is None) for m in matrices}) > 1:
        raise ValueError("matrices of different kinds cannot be joined")
    for a, b in pairwise(matrix.weight for matrix in matrices):
        if (
            a.data_ptr() + a.nbytes != b.data_ptr()
            or a.untyped_storage() is not b.untyped_storage()
        ):
            raise ValueError("matrices that lie apart cannot be joined")
    size = sum(len(matrix.weight) for matrix in matrices), *first.shape[1:]
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    return replace(
        matrices[0],
        weight=first.as_strided(size, first.stride()),
        bias=torch.cat(biases) if biases else None,
        outputs=sum(matrix.columns for matrix in matrices),
    )
