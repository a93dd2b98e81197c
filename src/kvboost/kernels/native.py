"""The C kernels. Shapes, strides and slots are checked here, since C trusts what it is given."""

import sys
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvboost.arrays import Ints
from kvboost.containers import cores_allowed
from kvboost.kernels import _native
from kvboost.kernels.layout import Layout
from kvboost.kernels.pages import weight_bytes
from kvboost.kernels.quantized import GROUP, Quantized
from kvboost.kernels.reference import BLOCK, Matrix, Part, ReferenceKernels, Scoring

# As in csrc/kernels.h.
PANEL, STATE = 16, 32
WHOLE = 0, 0, 0, 0  # attention that is not in parts
FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
CODES = {(8, False): 3, (4, False): 4, (4, True): 5}  # by bits, and whether there are zeros


def variants() -> list[str]:
    """The instruction sets that this processor runs, fastest first."""
    return _native.variants()


class NativeKernels(ReferenceKernels):
    """The CPU path, over a bfloat16 pool. A row's bits do not depend on the rows beside it."""

    is_native = True

    def __init__(self, variant: str) -> None:
        self.name = variant
        self.variant = variants().index(variant)
        self._scratch = torch.empty(0, dtype=torch.float32)
        self._most_threads = min(cores_allowed(), default=sys.maxsize)

    @property
    def threads(self) -> int:
        return min(torch.get_num_threads(), self._most_threads)

    def scratch(self, floats: int) -> int:
        """The address of memory that is good until the next call."""
        if self._scratch.numel() < floats:
            self._scratch = self._scratch.new_empty(floats)
        return self._scratch.data_ptr()

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None) -> Matrix:
        if isinstance(weight, Quantized):
            (outputs, inputs), code, panels = weight.codes.shape, weight.code, weight.packed()
        else:
            (outputs, inputs), code = weight.shape, None
            pair = 2 if weight.dtype == torch.bfloat16 else 1
            if outputs % GROUP or inputs % pair:
                weight = functional.pad(weight, (0, -inputs % pair, 0, -outputs % GROUP))
            panels = weight.reshape(len(weight) // PANEL, PANEL, -1, pair).transpose(1, 2)
        if bias is not None:
            if bias.shape != (outputs,):
                raise ValueError(f"a bias of {bias.shape} is not that of {outputs} outputs")
            bias = functional.pad(bias.float(), (0, -outputs % GROUP))
        packed = weight_bytes(panels.nbytes).view(panels.dtype).view(panels.shape).copy_(panels)
        return Matrix(packed, bias, outputs, inputs, code)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = dense_rows(x, matrix.inputs)
        columns = matrix.columns
        out = x.new_empty((*x.shape[:-1], columns))
        fields = x.data_ptr(), out.data_ptr(), x.numel() // matrix.inputs, matrix.inputs
        _native.linear(self.variant, self.threads, *fields, *matrix_fields(matrix))
        return out if columns == matrix.outputs else out[..., : matrix.outputs].contiguous()

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        if matrix.code:
            return super().embed(tokens, matrix)
        rows = matrix.weight[tokens // PANEL, :, tokens % PANEL]
        return rows.flatten(-2)[..., : matrix.inputs].float()

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        width = weight.numel()
        x, weight = dense_rows(x, width), dense_rows(weight, width)
        out = torch.empty_like(x)
        fields = x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.numel() // width, width
        _native.rms_norm(self.variant, self.threads, *fields, epsilon)
        return out

    def silu(self, x: Tensor) -> Tensor:
        x = dense_rows(x, x.shape[-1])
        out = torch.empty_like(x)
        fields = x.data_ptr(), 0, out.data_ptr(), 1, x.numel()
        _native.silu(self.variant, self.threads, *fields)
        return out

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Tensor,
        layout: Layout,
        scoring: Scoring,
    ) -> Tensor:
        shape = 1, layer.shape[1], layout.rows, layer.shape[3]
        written = *_strided(k, shape), *_strided(v, shape)
        return self._attend(q, written, layer, layout, scoring, WHOLE)

    def attend_parts(
        self, q: Tensor, parts: Callable[[], Iterable[Part]], layout: Layout, scoring: Scoring
    ) -> Tensor:
        _, heads, rows, width = q.shape
        state, out = q.new_empty(rows, heads, STATE + width + -width % GROUP), q
        for weighs in range(2 if len(layout.mass) else 1):
            for part in parts():
                if part.places.start % BLOCK or part.places.start < 0:
                    raise ValueError(f"{part.places} does not begin with a block")
                own = state.data_ptr(), part.places.start, part.places.stop, weighs
                out = self._attend(q, (0,) * 6, part.layer, part.layout, scoring, own)
        return out

    def _attend(
        self,
        q: Tensor,
        written: tuple[int, ...],
        layer: Tensor,
        layout: Layout,
        scoring: Scoring,
        part: tuple[int, ...],
    ) -> Tensor:
        rows, heads, width = layout.rows, q.shape[1], layer.shape[3]
        out = q.new_empty((1, rows, heads, width))
        _native.attend(
            *(self.variant, self.threads, *_strided(q, (1, heads, rows, width)), *written),
            *(out.data_ptr(), layer.data_ptr(), layer.data_ptr() + layer.nbytes // 2),
            *(*layout_fields(layer, layout, heads), *scoring_fields(scoring, heads), *part),
        )
        return out

    def move(self, pool: Tensor, source: Ints, target: Ints, cos: Tensor, sin: Tensor) -> None:
        if np.isin(source, target).any():
            raise ValueError("source and target must be distinct slots of the pool")
        _check_pool(pool, int(target.max()))
        self._over_tokens(_native.move, pool, (source, target), cos, sin)

    def sum_groups(
        self, pool: Tensor, slots: Ints, groups: Ints, cos: Tensor, sin: Tensor, sums: Tensor
    ) -> None:
        fields = _group_fields(pool, groups, sums)
        self._over_tokens(_native.sum_groups, pool, (slots, groups), cos, sin, *fields)

    def shift_groups(
        self, pool: Tensor, slots: Ints, groups: Ints, cos: Tensor, sin: Tensor, shifts: Tensor
    ) -> None:
        fields = _group_fields(pool, groups, shifts)
        self._over_tokens(_native.shift_groups, pool, (slots, groups), cos, sin, *fields)

    def probe(self, data: Tensor, rounds: int) -> float:
        """Read `data` and multiply in registers, to be timed. Returns the operations done."""
        data, out = dense_rows(data, data.numel()), torch.empty(2, dtype=torch.float64)
        _native.probe(
            self.variant, self.threads, data.data_ptr(), len(data), rounds, out.data_ptr()
        )
        return float(out[0])

    def _over_tokens(
        self,
        kernel: Callable[..., None],
        pool: Tensor,
        numbers: tuple[Ints, Ints],  # each token's slot, and one more number that the caller bounds
        cos: Tensor,
        sin: Tensor,
        *more: int,
    ) -> None:
        layers, _, kv_heads, slots, width = pool.shape
        tokens, half = cos.shape
        both = np.array(numbers, np.int32)
        if both.shape != (2, tokens) or sin.shape != cos.shape or 2 * half > width:
            raise ValueError(f"angles {cos.shape} do not fit {both.shape[1]} keys of width {width}")
        if both.min() < 0:
            raise ValueError(f"slot or group {both.min()} is negative")
        _check_pool(pool, int(both[0].max()))
        cos, sin = dense_rows(cos, half), dense_rows(sin, half)
        kernel(
            self.variant,
            self.threads,
            *(pool.data_ptr(), *(each.data_ptr() for each in torch.from_numpy(both))),
            *(cos.data_ptr(), sin.data_ptr(), layers, kv_heads, slots, width, tokens, half),
            *more,
        )


def _group_fields(pool: Tensor, groups: Ints, vectors: Tensor) -> tuple[int, int]:
    fits = vectors.shape[:-2] == pool.shape[:3] and groups.max() < vectors.shape[3]
    if not fits or dense_rows(vectors, pool.shape[4]) is not vectors:
        raise ValueError(f"{_describe(vectors)} do not fit the pool and its groups")
    return vectors.data_ptr(), vectors.shape[3]


def matrix_fields(matrix: Matrix) -> tuple[int, ...]:
    weight, bias = matrix.weight, 0 if matrix.bias is None else matrix.bias.data_ptr()
    code = matrix.code
    kind = (CODES[code.bits, code.has_zeros], code.block) if code else (FORMATS[weight.dtype], 0)
    return weight.data_ptr(), bias, matrix.inputs, matrix.columns, *kind


def scoring_fields(scoring: Scoring, heads: int) -> tuple[float, ...]:
    sinks = scoring.sinks
    if sinks is not None and dense_rows(sinks, heads) is not sinks:
        raise ValueError(f"expected dense sinks, got {_describe(sinks)}")
    address = 0 if sinks is None else sinks.data_ptr()
    return scoring.window or 0, float(scoring.scale), address, float(scoring.cap or 0)


def layout_fields(kv: Tensor, layout: Layout, heads: int) -> tuple[int, ...]:
    """The part of an attention job that all layers share. `kv` is one layer or several."""
    _check_pool(kv, layout.highest_slot)
    kv_heads, slots, width = kv.shape[-3:]
    mass = layout.mass
    if heads % kv_heads or width % 2 or mass.shape[1] != kv_heads or not mass.is_cpu:
        raise ValueError(f"{heads} heads and this layout do not fit a pool of {kv.shape}")
    sizes = layout.rows, heads, kv_heads, width, slots, mass.shape[2]
    return *layout.addresses, mass.data_ptr(), *sizes


def dense_rows(x: Tensor, width: int) -> Tensor:
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1] != width:
        raise ValueError(f"expected float32 rows of {width} on the CPU, got {_describe(x)}")
    return x.contiguous()


def _strided(x: Tensor, shape: tuple[int, int, int, int]) -> tuple[int, int, int]:
    _, head_stride, row_stride, stride = x.stride()
    if x.dtype != torch.float32 or not x.is_cpu or x.shape != shape or stride != 1:
        raise ValueError(f"expected dense float32 heads {shape} on the CPU, got {_describe(x)}")
    return x.data_ptr(), row_stride, head_stride


def _check_pool(kv: Tensor, highest_slot: int) -> None:  # [..., 2, kv heads, slots, width]
    if kv.dtype != torch.bfloat16 or not kv.is_cpu or not kv.is_contiguous() or kv.shape[-4] != 2:
        raise ValueError(f"expected a dense bfloat16 pool on the CPU, got {_describe(kv)}")
    if highest_slot >= kv.shape[-2]:
        raise ValueError(f"slot {highest_slot} is outside a pool of {kv.shape[-2]}")


def _describe(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)} with strides {x.stride()} on {x.device}"
