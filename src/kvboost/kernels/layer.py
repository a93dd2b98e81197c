"""A fused decoder layer, run as one native call. Its reference is the model's own layer.

The classes here mirror the structs of `csrc/kernels.h`. Each checks its sizes, since C does not,
and raises `ValueError` if they are inconsistent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kvboost.kernels import _native
from kvboost.kernels.layout import Layout
from kvboost.kernels.native import (
    NO_MATRIX,
    UNPARTITIONED,
    NativeKernels,
    address,
    attention_fields,
    convolution_fields,
    dense_rows,
    layout_fields,
    matrix_fields,
    pool_fields,
    recurrence_fields,
    state_fields,
)
from kvboost.kernels.recurrent import RecurrenceParams
from kvboost.kernels.reference import Activation, AttentionParams, Matrix

Fields = tuple[float, ...]

# The number of fields in each struct, for the zeros of the parts that a layer lacks.
ATTENTION_WEIGHTS, DELTA_WEIGHTS, MLP_WEIGHTS = 31, 35, 23
ATTENTION, CONVOLUTION, RECURRENCE = 33, 13, 25
# How many fields at the start of those last three the kernel fills in itself.
ATTENTION_INPUTS, CONVOLUTION_INPUTS, RECURRENCE_INPUTS = 10, 3, 13


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class AttentionMixer:
    """RoPE attention. Without `k` and `v`, it reads the KV that another layer wrote."""

    q: Matrix
    k: Matrix | None
    v: Matrix | None
    o: Matrix
    kv_heads: int
    head_dim: int
    params: AttentionParams
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None

    @property
    def is_gated(self) -> bool:
        """Whether each query head is followed by a gate for its output, as in Qwen3.5."""
        return self.q.outputs == 2 * self.o.inputs

    def scratch(self) -> tuple[int, int]:
        return self.o.inputs, max(_columns(self.q, self.k, self.v), self.o.columns)

    def weight_fields(self, hidden: int) -> Fields:
        heads, kv_width = self.o.inputs // self.head_dim, self.kv_heads * self.head_dim
        _require(heads % self.kv_heads == 0 and (self.k is None) == (self.v is None))
        widths = heads * self.head_dim * (1 + self.is_gated), kv_width, kv_width
        return (
            *_matrices(hidden, widths, self.q, self.k, self.v),
            *_matrices(heads * self.head_dim, [hidden], self.o),
            *(x for n in (self.q_norm, self.k_norm, self.v_norm) for x in _norm(n, self.head_dim)),
            self.is_gated,
            *(0,) * DELTA_WEIGHTS,
        )

    def pass_fields(self, memory: Sequence[Tensor], layout: Layout, shared: Fields) -> Fields:
        """`memory` is this layer's KV, and `shared` the layout's fields."""
        (kv,) = memory
        _require(kv.shape[1::2] == (self.kv_heads, self.head_dim) and len(kv) == 2)
        before, sizes, after = self._constant_fields
        return *before, *pool_fields(kv, layout), *shared, *sizes, kv.shape[2], *after

    @cached_property
    def _constant_fields(self) -> tuple[Fields, Fields, Fields]:
        heads, rest = self.o.inputs // self.head_dim, (0,) * (CONVOLUTION + RECURRENCE)
        return (
            (0,) * ATTENTION_INPUTS,
            (heads, self.kv_heads, self.head_dim),
            (*attention_fields(self.params, heads), *UNPARTITIONED, *rest),
        )


@dataclass(frozen=True)
class DeltaMixer:
    """Gated DeltaNet: a short convolution, the delta rule, and a norm that `z` gates."""

    qkv: Matrix
    z: Matrix
    beta: Matrix
    alpha: Matrix
    out: Matrix
    taps: Tensor  # [taps, channels]
    decay_rate: Tensor  # [heads]: a row's log decay is `decay_rate * softplus(alpha + decay_bias)`
    decay_bias: Tensor
    norm: Norm
    key_heads: int
    key_dim: int
    is_tiled: bool = False  # `out` takes the first head of each key head, then the second

    def scratch(self) -> tuple[int, int]:
        inputs = _columns(self.qkv, self.z, self.beta, self.alpha)
        return self.out.inputs, max(inputs + self.qkv.outputs, self.out.columns)

    def weight_fields(self, hidden: int) -> Fields:
        (heads, _, value_dim), channels = self._state_shape, self.taps.shape[1]
        values = heads * value_dim
        _require(channels == 2 * self.key_heads * self.key_dim + values)
        _require(all(dense_rows(x, heads) is x for x in (self.decay_rate, self.decay_bias)))
        return (
            *(0,) * ATTENTION_WEIGHTS,
            *_matrices(hidden, [channels, values], self.qkv, self.z),
            *_matrices(hidden, [heads, heads], self.beta, self.alpha),
            *_matrices(values, [hidden], self.out),
            *(self.decay_rate.data_ptr(), self.decay_bias.data_ptr(), *_norm(self.norm, value_dim)),
            self.is_tiled,
        )

    def pass_fields(self, memory: Sequence[Tensor], layout: Layout, shared: Fields) -> Fields:
        """`memory` is the states of this layer's convolution and of its delta rule."""
        (taps, channels), (before, between) = self.taps.shape, self._constant_fields
        return (
            *(*before, *state_fields(memory[0], (taps - 1, channels), layout)),
            *(*between, *state_fields(memory[1], self._state_shape, layout)),
        )

    @cached_property
    def _state_shape(self) -> tuple[int, int, int]:
        return self.beta.outputs, self.key_dim, self.out.inputs // self.beta.outputs

    @cached_property
    def _constant_fields(self) -> tuple[Fields, Fields]:
        heads, key_dim, value_dim = self._state_shape
        params = RecurrenceParams(key_dim**-0.5, delta_rule=True, normalizes=True)
        recurrence = recurrence_fields(heads, self.key_heads, key_dim, value_dim, params)
        return (
            (*(0,) * (ATTENTION + CONVOLUTION_INPUTS), *convolution_fields(self.taps, None, True)),
            (*(0,) * RECURRENCE_INPUTS, *recurrence),
        )


@dataclass(frozen=True)
class MLP:
    """A gated MLP between two optional norms. Without `up`, it gates the layer's own embedding."""

    gate: Matrix
    up: Matrix | None
    down: Matrix
    activation: Activation
    before: Norm | None = None
    after: Norm | None = None

    def scratch(self) -> tuple[int, int]:
        return self.down.columns, _columns(self.gate, self.up)

    def weight_fields(self, hidden: int) -> Fields:
        return (
            *(*_norm(self.before, hidden), *_norm(self.after, hidden)),
            *_matrices(hidden, [self.down.inputs] * 2, self.gate, self.up),
            *(*_matrices(self.down.inputs, [hidden], self.down), self.activation),
        )


class FusedLayer:
    """A token mixer and up to two MLPs, each of which adds its result to the hidden states.

    `layer_input_mlp` takes the embedding that Gemma 4 gives each layer, and `scale` multiplies the
    layer's output.
    """

    def __init__(
        self,
        mixer: AttentionMixer | DeltaMixer,
        before: Norm | None,
        after: Norm | None = None,
        mlp: MLP | None = None,
        layer_input_mlp: MLP | None = None,
        scale: float = 1.0,
    ) -> None:
        self.mixer, self.layer_input_mlp, mlps = mixer, layer_input_mlp, (mlp, layer_input_mlp)
        self._parts = before, after, mlp  # these references keep alive what C has the addresses of
        self.hidden = hidden = (
            mixer.q.inputs if isinstance(mixer, AttentionMixer) else mixer.z.inputs
        )
        _require(not mlp or mlp.up is not None)
        self.weight_fields: Fields = (
            *(float(scale), *_norm(before, hidden), *_norm(after, hidden)),
            *mixer.weight_fields(hidden),
            *(x for m in mlps for x in (m.weight_fields(hidden) if m else (0,) * MLP_WEIGHTS)),
        )
        # The floats that a row needs in each of the two scratch buffers.
        sizes = [(hidden, 0), *(part.scratch() for part in (mixer, *mlps) if part)]
        self.narrow, self.wide = map(max, zip(*sizes, strict=True))


class QueryCorrection(NamedTuple):
    """A low-rank update to the query projection, for some rows."""

    first: Matrix
    second: Matrix
    rows: Tensor  # int64

    def fields(self, layer: FusedLayer, num_rows: int) -> Fields:
        rows, rank = self.rows, self.first.outputs
        _require(
            isinstance(mixer := layer.mixer, AttentionMixer)
            and self.second.outputs == mixer.q.outputs
        )
        _require((self.first.inputs, self.second.inputs) == (layer.hidden, rank))
        _require(rows.dtype == torch.int64 and rows.is_contiguous())
        _require(all(0 <= row < num_rows for row in rows.tolist()))
        return *matrix_fields(self.first), *matrix_fields(self.second), rows.data_ptr(), len(rows)


NO_CORRECTION = (*NO_MATRIX, *NO_MATRIX, 0, 0)


class LayerCall(NamedTuple):
    layer: FusedLayer
    memory: Sequence[Tensor]  # its KV or its states, in the pool
    layout: Layout
    correction: QueryCorrection | None = None


def run_layers(
    native: NativeKernels,
    layers: Sequence[LayerCall],
    x: Tensor,  # [1, rows, hidden]
    cos: Tensor,  # [1, rows, rotary_dim]
    sin: Tensor,
    layer_input: Tensor | None = None,  # [1, rows, width]
    *,
    only_kv: bool = False,
) -> Tensor:
    """Run consecutive layers on the same rows, and return the hidden states.

    With `only_kv` the last layer stops once its KV is written, and its input is returned.

    All arguments are checked before the first layer runs: each layer's weights flush the CPU
    caches, which makes Python between layers slow.
    """
    rows, hidden, rotary_dim = layers[0].layout.rows, layers[0].layer.hidden, cos.shape[-1]
    x = dense_rows(x, hidden).clone()
    cos, sin = dense_rows(cos, rotary_dim), dense_rows(sin, rotary_dim)
    if not x.shape[:-1] == cos.shape[:-1] == sin.shape[:-1] == (1, rows):
        raise ValueError(f"{x.shape} and {cos.shape} do not match the layout's {rows} rows")
    if layer_input is not None:
        layer_input = dense_rows(layer_input, layer_input.shape[-1])
    narrow, wide = max(x.layer.narrow for x in layers), max(x.layer.wide for x in layers)
    scratch = native.scratch(rows * (narrow + wide))
    shared = {layout: layout_fields(layout) for layout in {x.layout for x in layers}}
    leading_fields = (
        *(native.variant, native.threads, x.data_ptr(), cos.data_ptr(), sin.data_ptr()),
        *(address(layer_input), scratch, scratch + 4 * rows * narrow, rows, hidden, rotary_dim),
    )
    calls = []
    for number, (layer, memory, layout, correction) in enumerate(layers, 1):
        _require((layer.hidden, layout.rows) == (hidden, rows))
        _require(rotary_dim <= getattr(layer.mixer, "head_dim", rotary_dim))
        if mlp := layer.layer_input_mlp:
            _require(layer_input is not None and layer_input.shape == (1, rows, mlp.down.inputs))
        stops_at_kv = only_kv and number == len(layers)
        pass_fields = layer.mixer.pass_fields(memory, layout, shared[layout])
        corrected = correction.fields(layer, rows) if correction else NO_CORRECTION
        calls.append((*leading_fields, stops_at_kv, *corrected, *layer.weight_fields, *pass_fields))
    for fields in calls:
        _native.layer(*fields)  # type: ignore[arg-type]
    return x


def _matrices(inputs: int, outputs: Sequence[int], *matrices: Matrix | None) -> Fields:
    """Return the fields of matrices that share an input, after checking their shapes."""
    pairs = zip(matrices, outputs, strict=True)
    _require(all((m.inputs, m.outputs) == (inputs, size) for m, size in pairs if m))
    if len({matrix.weight.dtype for matrix in matrices if matrix}) > 1:
        raise ValueError("matrices that share an input must all be quantized, or of one dtype")
    return tuple(x for m in matrices for x in (matrix_fields(m) if m else NO_MATRIX))


def _norm(norm: Norm | None, width: int) -> Fields:
    if not norm:
        return 0, 0
    _require(norm.weight is None or dense_rows(norm.weight, width) is norm.weight)
    return address(norm.weight), float(norm.epsilon)


def _columns(*matrices: Matrix | None) -> int:
    return sum(matrix.columns for matrix in matrices if matrix)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("the layer's weights, memory and inputs have inconsistent shapes")
