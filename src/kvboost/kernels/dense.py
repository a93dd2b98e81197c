"""A whole decoder layer as one native call. Its twin is the model's own layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvboost.kernels import _native
from kvboost.kernels.layout import Layout
from kvboost.kernels.native import Native, attention_fields, dense_rows, matrix_fields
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


class DenseLayer:
    """Raises `ValueError` if the parts do not fit together."""

    def __init__(self, native: Native, parts: DenseParts) -> None:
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
        self._native = native
        self._hidden, self._width, self._scale, self._window = hidden, p.width, p.scale, p.window
        self._heads, self._kv_heads = p.q.outputs // p.width, p.k.outputs // p.width
        # C is given the addresses of these.
        self._norms = [dense_rows(norm, hidden) for norm in p.norms]
        self._matrices = _laid_out([[p.q, p.k, p.v], [p.o], [p.gate, p.up], [p.down]])
        self._fields = [
            *(norm.data_ptr() for norm in self._norms),
            p.epsilon,
            *(field for matrix in self._matrices for field in matrix_fields(matrix)),
        ]
        self._narrow = max(_columns(p.q), _columns(p.down))
        self._wide = max(map(_columns, self._matrices))

    def __call__(
        self,
        x: Tensor,  # [1, rows, hidden]
        cos: Tensor,  # [1, rows, width]
        sin: Tensor,
        layer: Tensor,  # [2, kv heads, slots, width]
        layout: Layout,
        *,
        only_kv: bool = False,
    ) -> Tensor:
        """With `only_kv` it stops once the KV is written, and what it returns means nothing."""
        rows, width, native = layout.rows, self._width, self._native
        x, cos, sin = dense_rows(x, self._hidden), dense_rows(cos, width), dense_rows(sin, width)
        if not x.shape[:-1] == cos.shape[:-1] == sin.shape[:-1] == (1, rows):
            raise ValueError(f"{x.shape} and {cos.shape} are not the layout's {rows} rows")
        if layer.shape[1::2] != (self._kv_heads, width):
            raise ValueError(f"a pool layer of {layer.shape} is not this layer's")
        out = torch.empty_like(x)
        scratch = native.scratch(rows * (self._narrow + self._wide))
        _native.dense(
            native.variant,
            native.threads,
            *(x.data_ptr(), cos.data_ptr(), sin.data_ptr(), out.data_ptr()),
            *(scratch, scratch + 4 * rows * self._narrow),
            only_kv,
            *self._fields,
            *attention_fields(layer, layout, self._heads, self._scale, self._window),
        )
        return out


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
