"""Bindings to the C kernels. Shapes, strides and slots are checked here, because C does not."""

import ctypes
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from math import prod
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvboost.arrays import Ints
from kvboost.containers import cores_allowed
from kvboost.kernels import _native
from kvboost.kernels.formats import GROUP, SCALE_DTYPES, QuantFormat
from kvboost.kernels.layout import Layout
from kvboost.kernels.pages import weight_bytes
from kvboost.kernels.quantized import LONGEST_BLOCK, Quantized
from kvboost.kernels.recurrent import RecurrenceParams
from kvboost.kernels.reference import (
    BLOCK,
    Activation,
    AttentionParams,
    Matrix,
    MatrixGroups,
    Part,
    ReferenceKernels,
)
from kvboost.process import openmp_runtime

# As in csrc/kernels.h.
PANEL, STATE, MOST_TAPS = 16, 32, 8
UNPARTITIONED = 0, 0, 0, 0  # the `Part` fields of attention over the whole context at once
FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.uint8: 3}
NO_MATRIX, NO_HEADS, NO_GROUPS = (0,) * 6, (0,) * 3, (0,) * 3
OPENMP_FUNCTIONS = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"


def _share_torch_threads() -> bool:
    """Point the kernels at torch's OpenMP runtime, and return whether there is one."""
    runtime = openmp_runtime()
    if runtime and all(hasattr(runtime, name) for name in OPENMP_FUNCTIONS):
        functions = (ctypes.cast(runtime[name], ctypes.c_void_p) for name in OPENMP_FUNCTIONS)
        _native.use_openmp(*(function.value or 0 for function in functions))
        return True
    warnings.warn(
        "this build of torch has no OpenMP runtime that KVBoost's C kernels can share, so they run "
        "on one thread. Install a torch that was built with OpenMP, as the official wheels are.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


HAS_THREADS = _share_torch_threads()


def variants() -> list[str]:
    """Return the instruction sets that this processor supports, fastest first."""
    return _native.variants()


class NativeKernels(ReferenceKernels):
    """The CPU kernels, over a bfloat16 pool.

    They are batch-invariant: a row's result does not depend on the other rows, bit for bit.
    """

    is_native = True

    def __init__(self, variant: str) -> None:
        self.name = variant
        self.variant = variants().index(variant)
        self._scratch = torch.empty(0, dtype=torch.float32)
        self._max_threads = min(cores_allowed(), default=sys.maxsize) if HAS_THREADS else 1
        self._tables: WeakKeyDictionary[MatrixGroups, Tensor | None] = WeakKeyDictionary()

    @property
    def arithmetic(self) -> str:
        # Integer sums are exact, so the instructions that compute them change no bit.
        return self.name.removesuffix("_vnni").removesuffix("_dot")

    @property
    def legacy_arithmetic(self) -> str:
        return "avx512" if self.name == "amx" else self.arithmetic

    @property
    def threads(self) -> int:
        return min(torch.get_num_threads(), self._max_threads)

    def keeps_packed(self, quant_format: QuantFormat, device: torch.device) -> bool:
        return True

    def scratch(self, floats: int) -> int:
        """Return the address of scratch memory that stays valid until the next call."""
        if self._scratch.numel() < floats:
            self._scratch = self._scratch.new_empty(floats)
        return self._scratch.data_ptr()

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None, memory: Tensor | None = None
    ) -> Matrix:
        outputs, inputs = weight.shape
        if bias is not None:
            if bias.shape != (outputs,):
                raise ValueError(f"a bias of {bias.shape} does not match {outputs} outputs")
            bias = functional.pad(bias.float(), (0, -outputs % GROUP))

        def allocate(size: int) -> Tensor:
            return weight_bytes(size) if memory is None else memory[:size]

        if isinstance(weight, Quantized):
            size = prod(weight.quant_format.packed_shape(outputs, inputs))
            return Matrix(weight.pack(allocate(size)), bias, outputs, inputs, weight.quant_format)
        pair = 2 if weight.dtype == torch.bfloat16 else 1
        if outputs % GROUP or inputs % pair:
            weight = functional.pad(weight, (0, -inputs % pair, 0, -outputs % GROUP))
        panels = weight.reshape(len(weight) // PANEL, PANEL, -1, pair).transpose(1, 2)
        packed = allocate(panels.nbytes).view(panels.dtype).view(panels.shape)
        if pair == 2 and weight.is_contiguous() and not weight.storage_offset() % 2:
            packed.view(torch.int32).copy_(panels.view(torch.int32))  # far faster than by pairs
        else:
            packed.copy_(panels)
        return Matrix(packed, bias, outputs, inputs)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._linear(x, matrix, NO_GROUPS)

    def grouped_linear(self, x: Tensor, counts: Ints, groups: MatrixGroups) -> Tensor:
        if groups not in self._tables:
            self._tables[groups] = matrix_table(groups)
        if (table := self._tables[groups]) is None:
            return super().grouped_linear(x, counts, groups)
        if counts.shape != table.shape[:1] or counts.min() < 0 or (counts.sum(),) != x.shape[:-1]:
            raise ValueError(f"{counts} do not divide {_describe(x)} among {len(table)} matrices")
        rows = torch.from_numpy(counts.astype(np.int64))
        return self._linear(x, groups.matrices[0], (table.data_ptr(), rows.data_ptr(), len(table)))

    def _linear(self, x: Tensor, matrix: Matrix, group_fields: tuple[int, ...]) -> Tensor:
        x = dense_rows(x, matrix.inputs)
        columns = matrix.columns
        out = x.new_empty((*x.shape[:-1], columns))
        fields = x.data_ptr(), out.data_ptr(), x.numel() // matrix.inputs, matrix.inputs
        parts = *matrix_fields(matrix), *NO_MATRIX, *NO_MATRIX
        _native.linear(self.variant, self.threads, *fields, *parts, *group_fields)
        return out if columns == matrix.outputs else out[..., : matrix.outputs].contiguous()

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        if matrix.quant_format:
            return super().embed(tokens, matrix)
        rows = matrix.weight[tokens // PANEL, :, tokens % PANEL]
        return rows.flatten(-2)[..., : matrix.inputs].float()

    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        hidden = x.shape[-1] if weight is None else weight.numel()
        x = dense_rows(x, hidden)
        weight, out = None if weight is None else dense_rows(weight, hidden), torch.empty_like(x)
        fields = x.data_ptr(), out.data_ptr(), x.numel() // hidden, hidden
        _native.rms_norm(self.variant, self.threads, *fields, address(weight), float(epsilon))
        return out

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        x = dense_rows(x, x.shape[-1])
        out = torch.empty_like(x)
        _native.activate(self.variant, self.threads, x.data_ptr(), out.data_ptr(), x.numel(), kind)
        return out

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        has_silu: bool,
        states: Tensor,
        layout: Layout,
    ) -> Tensor:
        taps, channels = weight.shape
        if taps > MOST_TAPS:
            return super().convolve(x, weight, bias, has_silu, states, layout)
        x = x if x.stride(-1) == 1 else x.contiguous()
        data, stride, _ = _strided(x[None, None], (1, 1, layout.rows, channels))
        out = x.new_empty(x.shape)
        _native.convolve(
            *(self.variant, self.threads, data, stride, out.data_ptr()),
            *convolution_fields(weight, bias, has_silu),
            *state_fields(states, (taps - 1, channels), layout),
        )
        return out

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        params: RecurrenceParams,
        states: Tensor,
        layout: Layout,
    ) -> Tensor:
        (_, key_heads, key_dim), (_, heads, value_dim), rows = k.shape, v.shape, layout.rows
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        inputs = (
            field
            for x, like in ((q, k), (k, k), (v, v))
            for field in _strided(x.transpose(0, 1)[None], (1, like.shape[1], rows, like.shape[2]))
        )
        log_decay, beta = (dense_rows(x.reshape(rows, heads), heads) for x in (log_decay, beta))
        out = v.new_empty(v.shape)
        _native.recur(
            *(self.variant, self.threads, *inputs, log_decay.data_ptr(), beta.data_ptr(), heads),
            *(out.data_ptr(), *recurrence_fields(heads, key_heads, key_dim, value_dim, params)),
            *state_fields(states, (heads, key_dim, value_dim), layout),
        )
        return out

    def attend(
        self,
        q: Tensor,  # [1, heads, rows, head_dim]
        k: Tensor | None,  # [1, kv heads, rows, head_dim]
        v: Tensor | None,
        layer: Tensor,  # [planes, kv heads, slots, head_dim]
        layout: Layout,
        params: AttentionParams,
    ) -> Tensor:  # [1, rows, heads, head_dim]
        shape, kv_fields = (1, layer.shape[1], layout.rows, layer.shape[3]), 2 * NO_HEADS
        if k is not None and v is not None:
            kv_fields = *_strided(k, shape), *_strided(v, shape)
        return self._attend(q, kv_fields, layer, layout, params, UNPARTITIONED)

    def attend_parts(
        self,
        q: Tensor,
        parts: Callable[[], Iterable[Part]],
        layout: Layout,
        params: AttentionParams,
    ) -> Tensor:
        _, heads, rows, head_dim = q.shape
        state, out = q.new_empty(rows, heads, STATE + head_dim + -head_dim % GROUP), q
        for scoring_pass in range(2 if len(layout.attention_scores) else 1):
            for part in parts():
                if part.span.start % BLOCK or part.span.start < 0:
                    raise ValueError(f"{part.span} does not start at a multiple of {BLOCK}")
                part_fields = state.data_ptr(), part.span.start, part.span.stop, scoring_pass
                out = self._attend(q, 2 * NO_HEADS, part.layer, part.layout, params, part_fields)
        return out

    def _attend(
        self,
        q: Tensor,
        kv_fields: tuple[int, ...],
        layer: Tensor,
        layout: Layout,
        params: AttentionParams,
        part_fields: tuple[int, ...],
    ) -> Tensor:
        rows, heads, head_dim = layout.rows, q.shape[1], layer.shape[3]
        if heads % layer.shape[1]:
            raise ValueError(f"{heads} heads do not fit a pool of {layer.shape}")
        out = q.new_empty((1, rows, heads, head_dim))
        _native.attend(
            *(self.variant, self.threads, *_strided(q, (1, heads, rows, head_dim)), *kv_fields),
            *(out.data_ptr(), *pool_fields(layer, layout), *layout_fields(layout), heads),
            *(*layer.shape[1::2], layer.shape[2], *attention_fields(params, heads), *part_fields),
        )
        return out

    def move(self, pool: Tensor, source: Ints, target: Ints, cos: Tensor, sin: Tensor) -> None:
        if np.isin(source, target).any():
            raise ValueError("source and target must be distinct slots of the pool")
        _check_pool(pool, int(target.max()))
        self._run_per_token(_native.move, pool, (source, target), cos, sin)

    def sum_groups(
        self, pool: Tensor, slots: Ints, groups: Ints, cos: Tensor, sin: Tensor, sums: Tensor
    ) -> None:
        fields = _group_fields(pool, groups, sums)
        self._run_per_token(_native.sum_groups, pool, (slots, groups), cos, sin, *fields)

    def shift_groups(
        self, pool: Tensor, slots: Ints, groups: Ints, cos: Tensor, sin: Tensor, shifts: Tensor
    ) -> None:
        fields = _group_fields(pool, groups, shifts)
        self._run_per_token(_native.shift_groups, pool, (slots, groups), cos, sin, *fields)

    def probe(self, data: Tensor, rounds: int) -> float:
        """Read `data` and multiply in registers, for benchmarks. Return the operation count."""
        data, out = dense_rows(data, data.numel()), torch.empty(2, dtype=torch.float64)
        _native.probe(
            self.variant, self.threads, data.data_ptr(), len(data), rounds, out.data_ptr()
        )
        return float(out[0])

    def _run_per_token(
        self,
        kernel: Callable[..., None],
        pool: Tensor,
        numbers: tuple[Ints, Ints],  # each token's slot, and an index that the caller has checked
        cos: Tensor,
        sin: Tensor,
        *extra_fields: int,
    ) -> None:
        head_dim, (tokens, half) = pool.shape[4], cos.shape
        per_token = np.array(numbers, np.int32)
        if per_token.shape != (2, tokens) or sin.shape != cos.shape or 2 * half > head_dim:
            keys = f"{per_token.shape[1]} keys with head_dim {head_dim}"
            raise ValueError(f"angles {cos.shape} do not fit {keys}")
        if per_token.min() < 0:
            raise ValueError(f"slot or group {per_token.min()} is negative")
        _check_pool(pool, int(per_token[0].max()))
        cos, sin = dense_rows(cos, half), dense_rows(sin, half)
        kernel(
            self.variant,
            self.threads,
            *(pool.data_ptr(), *(array.data_ptr() for array in torch.from_numpy(per_token))),
            *(cos.data_ptr(), sin.data_ptr(), *pool.shape, tokens, half),
            *extra_fields,
        )


def _group_fields(pool: Tensor, groups: Ints, vectors: Tensor) -> tuple[int, int]:
    matches = vectors.shape[:-2] == pool.shape[:3] and groups.max() < vectors.shape[3]
    if not matches or dense_rows(vectors, pool.shape[4]) is not vectors:
        raise ValueError(f"{_describe(vectors)} do not fit the pool and its groups")
    return vectors.data_ptr(), vectors.shape[3]


def matrix_fields(matrix: Matrix) -> tuple[int, ...]:
    """Return the fields of a `struct matrix`."""
    weight = matrix.weight
    description = _format_struct(matrix.quant_format).data_ptr() if matrix.quant_format else 0
    sizes = matrix.inputs, matrix.columns
    return weight.data_ptr(), address(matrix.bias), *sizes, FORMATS[weight.dtype], description


def matrix_table(groups: MatrixGroups) -> Tensor | None:
    """Return an array of `struct matrix`, or None if the matrices cannot share one product."""
    if len({(x.inputs, x.outputs, x.weight.dtype) for x in groups.matrices}) > 1:
        return None
    return torch.tensor([matrix_fields(x) for x in groups.matrices], device="cpu")


@cache
def _format_struct(quant_format: QuantFormat) -> Tensor:
    """Return a `struct quant_format`. The cache keeps it alive for C."""
    f, fields = quant_format, quant_format.fields
    if f.bits < 8 and f.sub_block * f.middle > 512:
        raise ValueError(f"the sums of {f} would overflow 16 bits")
    numbers = [f.block, f.sub_block, f.block_bytes, f.bits, f.low.bits]
    numbers += [SCALE_DTYPES.index(f.scale_dtype), bool(f.codebook)]
    for name in ("min", "zero", "sub_scales", "sub_mins"):
        numbers.append(fields[name].start if name in fields else 0)
    numbers += np.array(f.codebook or [0] * 16, np.int8).view(np.int32).tolist()
    for name, plane in (("low", f.low), ("high", f.high) if f.high else ("low", f.low)):
        byte, shift = plane.place(torch.arange(0, LONGEST_BLOCK, 4, device="cpu"))
        numbers += torch.stack([fields[name].start + byte * GROUP, shift], 1).flatten().tolist()
    return torch.tensor(numbers, dtype=torch.int32, device="cpu")


def attention_fields(params: AttentionParams, heads: int) -> tuple[float, ...]:
    """Return the window, scale, sinks and cap fields of a `struct attention`."""
    sinks = params.sinks
    if sinks is not None and dense_rows(sinks, heads) is not sinks:
        raise ValueError(f"expected dense sinks, got {_describe(sinks)}")
    window = params.window or 0, params.is_chunked
    return *window, float(params.scale), address(sinks), float(params.cap or 0)


def pool_fields(layer: Tensor, layout: Layout) -> tuple[int, int]:
    """Return the addresses of one layer's keys and values."""
    _check_pool(layer, layout.highest_slot)
    if layer.shape[-1] % 2 or layout.attention_scores.shape[1] < layer.shape[-3]:
        raise ValueError(f"this layout does not fit a pool of {layer.shape}")
    keys = layer.data_ptr()
    return keys, keys + layer.nbytes - layer.nbytes // len(layer)


def layout_fields(layout: Layout) -> tuple[int, ...]:
    """Return the fields of a `struct attention` that all layers share."""
    scores = layout.attention_scores
    if not scores.is_cpu:
        raise ValueError(f"expected a layout on the CPU, not on {scores.device}")
    return *layout.addresses, scores.data_ptr(), layout.rows, *scores.shape[1:]


def convolution_fields(weight: Tensor, bias: Tensor | None, has_silu: bool) -> tuple[int, ...]:
    """Return the fields of a `struct convolution` that describe its weights."""
    taps, channels = weight.shape
    given = [weight] if bias is None else [weight, bias]
    if taps > MOST_TAPS or any(dense_rows(x, channels) is not x for x in given):
        raise ValueError(f"expected up to {MOST_TAPS} dense taps, got {_describe(weight)}")
    return weight.data_ptr(), address(bias), channels, taps, has_silu


def recurrence_fields(
    heads: int, key_heads: int, key_dim: int, value_dim: int, params: RecurrenceParams
) -> tuple[float, ...]:
    """Return the sizes and parameters of a `struct recurrence`."""
    if heads % key_heads:
        raise ValueError(f"{heads} heads cannot share {key_heads} key heads")
    sizes = heads, key_heads, key_dim, value_dim
    return *sizes, params.delta_rule, params.normalizes, float(params.scale)


def state_fields(states: Tensor, shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    """Return the fields of a `struct state_rows`, for one layer's states: [state slots, *shape]."""
    is_dense = states.shape[1:] == shape and states[0].is_contiguous()
    if states.dtype != torch.float32 or not states.is_cpu or not is_dense:
        raise ValueError(f"expected float32 states of {shape} on the CPU, got {_describe(states)}")
    if layout.highest_state >= len(states):
        raise ValueError(f"state {layout.highest_state} is outside a pool of {len(states)}")
    return states.data_ptr(), states.stride(0), *layout.state_fields


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def dense_rows(x: Tensor, size: int) -> Tensor:
    """Return `x` made contiguous, after checking that it is float32 [..., size] on the CPU."""
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1] != size:
        raise ValueError(f"expected float32 rows of {size} on the CPU, got {_describe(x)}")
    return x.contiguous()


def _strided(x: Tensor, shape: tuple[int, int, int, int]) -> tuple[int, int, int]:
    """Return the fields of a `struct heads` for `x`, which must have this shape."""
    _, head_stride, row_stride, stride = x.stride()
    if x.dtype != torch.float32 or not x.is_cpu or x.shape != shape or stride != 1:
        raise ValueError(f"expected dense float32 heads {shape} on the CPU, got {_describe(x)}")
    return x.data_ptr(), row_stride, head_stride


def _check_pool(kv: Tensor, highest_slot: int) -> None:  # [..., kv heads, slots, head_dim]
    if kv.dtype != torch.bfloat16 or not kv.is_cpu or not kv.is_contiguous() or kv.shape[-4] > 2:
        raise ValueError(f"expected a dense bfloat16 pool on the CPU, got {_describe(kv)}")
    if highest_slot >= kv.shape[-2]:
        raise ValueError(f"slot {highest_slot} is outside a pool of {kv.shape[-2]}")


def _describe(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)} with strides {x.stride()} on {x.device}"
