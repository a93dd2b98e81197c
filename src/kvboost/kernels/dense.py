"""A whole decoder layer as one native call. Its twin is the model's own layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvboost.kernels import _native
from kvboost.kernels.layout import Layout
from kvboost.kernels.native import Native, dense_rows, layout_fields, matrix_fields
from kvboost.kernels.pages import weight_bytes
from kvboost.kernels.twins import Matrix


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
    scale: float
    window: int | None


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
        self._matrices = _laid_out([[p.q, p.k, p.v], [p.o], [p.gate, p.up], [p.down]])
        self.weight_fields = (
            *(norm.data_ptr() for norm in self._norms),
            p.epsilon,
            *(field for matrix in self._matrices for field in matrix_fields(matrix)),
        )
        self.last_fields = p.window or 0, p.scale
        scratch = max(_columns(p.q), _columns(p.down)), max(map(_columns, self._matrices))
        heads = p.q.outputs // p.width, p.k.outputs // p.width
        self.sizes = _Sizes(hidden, *heads, p.width, *scratch)


def run_layers(
    native: Native,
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


def _columns(matrix: Matrix) -> int:
    return matrix.weight.shape[0] * matrix.weight.shape[2]


def _laid_out(groups: Sequence[Sequence[Matrix]]) -> list[Matrix]:
    """Each group joined, and all in one run of memory, in the order that a step reads them."""
    sizes = [sum(matrix.weight.nbytes for matrix in group) for group in groups]
    return list(map(_joined, groups, weight_bytes(sum(sizes)).split(sizes)))


def _joined(matrices: Sequence[Matrix], memory: Tensor) -> Matrix:
    """Side by side, each with its padding."""
    if len({(matrix.weight.dtype, matrix.bias is None) for matrix in matrices}) > 1:
        raise ValueError("matrices of different kinds cannot be joined")
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    first = matrices[0].weight
    weight = memory.view(first.dtype).view(-1, *first.shape[1:])
    return Matrix(
        torch.cat([matrix.weight for matrix in matrices], out=weight),
        torch.cat(biases) if biases else None,
        sum(map(_columns, matrices)),
        matrices[0].inputs,
    )
