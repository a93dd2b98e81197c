"""A fused decoder layer on a GPU. Its reference is the model's own layer.

A Llama's layer is ten launches: norm with residual, QKV product, RoPE with the KV write, attention,
the merge of its splits, output product, norm with residual, gate and up product, gated activation,
and down product. The residual stream is float32, and the rest has the weights' dtype.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from kvboost.kernels.gpu import attention, rowwise
from kvboost.kernels.gpu.linear import input_dtype, product
from kvboost.kernels.layer_parts import MLP, AttentionMixer, FusedLayer, LayerCall, Norm
from kvboost.kernels.reference import Matrix, ReferenceKernels


class _Projections:
    """Matrices that share an input. Those that lie end to end in memory run as one product."""

    def __init__(self, *matrices: Matrix) -> None:
        runs = [[matrices[0]]]
        for before, matrix in pairwise(matrices):
            if _follows(matrix, before):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        self._products = [(_joined(run), [x.outputs for x in run]) for run in runs]
        self.input_dtype = input_dtype(matrices[0])

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [
            part for matrix, sizes in self._products for part in product(x, matrix).split(sizes, 1)
        ]


class _Residual:
    """The residual stream. A block's update is added by the launch that applies the next norm."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._pending: tuple[Tensor | None, Norm | None, float] = None, None, 1.0

    def add(self, update: Tensor, norm: Norm | None, scale: float) -> None:
        self._pending = update.contiguous(), norm, scale

    def read(self, norm: Norm | None = None, dtype: torch.dtype | None = None) -> Tensor:
        self._x, normed = rowwise.add_and_norm(self._x, *self._pending, norm, dtype)
        self._pending = None, None, 1.0
        return normed


class TritonLayer(FusedLayer):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(mixer := self.mixer, AttentionMixer):
            raise ValueError("a recurrent layer runs through its modules")
        self._attention = mixer
        self._qkv = _Projections(*(x for x in (mixer.q, mixer.k, mixer.v) if x))
        self._mlps = [
            (mlp, _Projections(*(x for x in (mlp.gate, mlp.up) if x)))
            for mlp in (self.mlp, self.layer_input_mlp)
            if mlp
        ]

    @staticmethod
    def run(
        kernels: ReferenceKernels,
        calls: Sequence[LayerCall],
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        layer_input: Tensor | None = None,
        *,
        only_kv: bool = False,
    ) -> Tensor:
        stream, rotation = _Residual(x[0].contiguous()), (cos[0].contiguous(), sin[0].contiguous())
        for call in calls:
            layer = call.layer
            assert isinstance(layer, TritonLayer)
            queries, gates = layer._project(stream, call, rotation)  # noqa: SLF001
            if only_kv and call is calls[-1]:
                break
            layer._finish(stream, call, queries, gates, layer_input)  # noqa: SLF001
        return stream.read()[None]

    def _project(
        self, stream: _Residual, call: LayerCall, rotation: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Write the layer's KV, and return its queries and the gates of their outputs."""
        mixer, x = self._attention, stream.read(self.before, self._qkv.input_dtype)
        q, *kv = self._qkv(x)
        if correction := call.correction:
            change = product(product(x[correction.rows], correction.first), correction.second)
            q.index_add_(0, correction.rows, change.to(q.dtype))
        q, *kv = (each.view(len(x), -1, mixer.head_dim) for each in (q, *kv))
        q, gates = (q[:, 0::2], q[:, 1::2]) if mixer.is_gated else (q, None)
        k, v = kv or (None, None)
        norms = mixer.q_norm, mixer.k_norm, mixer.v_norm
        queries = rowwise.rotate_and_write(q, k, v, call.memory[0], call.layout, rotation, norms)
        return queries, gates

    def _finish(
        self,
        stream: _Residual,
        call: LayerCall,
        queries: Tensor,
        gates: Tensor | None,
        layer_input: Tensor | None,
    ) -> None:
        mixer = self._attention
        out = attention.attend(queries, call.memory[0], call.layout, mixer.params)
        out = out if gates is None else out * gates.sigmoid()
        stream.add(product(out.flatten(1), mixer.o), self.after, 1.0 if self._mlps else self.scale)
        for mlp, projections in self._mlps:
            update = _run_mlp(mlp, projections, stream, layer_input)
            stream.add(update, mlp.after, self.scale if mlp is self._mlps[-1][0] else 1.0)


def _run_mlp(
    mlp: MLP, projections: _Projections, stream: _Residual, layer_input: Tensor | None
) -> Tensor:
    gates, *up = projections(stream.read(mlp.before, projections.input_dtype))
    values = up[0] if up else layer_input
    if values is None or values.shape[-2:] != gates.shape or values.stride(-1) != 1:
        raise ValueError("the layer's weights and inputs have inconsistent shapes")
    inner = rowwise.gate(gates, values.flatten(0, -2), mlp.activation, input_dtype(mlp.down))
    return product(inner, mlp.down)


def _follows(matrix: Matrix, before: Matrix) -> bool:
    """Return whether a matrix lies right after another of its kind, so that they can be joined."""
    a, b = before.weight, matrix.weight
    kinds = {(x.weight.dtype, x.quant_format, x.bias is None) for x in (before, matrix)}
    has_padding = before.quant_format and before.columns != before.outputs
    is_adjacent = (
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.data_ptr() + a.nbytes == b.data_ptr()
    )
    is_dense = a.is_contiguous() and b.is_contiguous() and not has_padding
    return len(kinds) == 1 and is_adjacent and is_dense


def _joined(matrices: Sequence[Matrix]) -> Matrix:
    """Return adjacent matrices as one, on the same memory."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    shape = sum(len(x.weight) for x in matrices), *first.weight.shape[1:]
    biases = [x.bias for x in matrices if x.bias is not None]
    return replace(
        first,
        weight=first.weight.as_strided(shape, first.weight.stride()),
        bias=torch.cat(biases) if biases else None,
        outputs=sum(x.outputs for x in matrices),
    )
