"""A fused decoder layer on a CPU, as one native call. Its reference is the model's own layer.

The fields here mirror the structs of `csrc/kernels.h`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvboost.kernels import _native
from kvboost.kernels.layer_parts import (
    MLP,
    AttentionMixer,
    DeltaMixer,
    FusedLayer,
    LayerCall,
    Norm,
    QueryCorrection,
    require,
)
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
from kvboost.kernels.reference import Matrix, ReferenceKernels

Fields = tuple[float, ...]

# The number of fields in each struct, for the zeros of the parts that a layer lacks.
ATTENTION_WEIGHTS, DELTA_WEIGHTS, MLP_WEIGHTS = 31, 35, 23
ATTENTION, CONVOLUTION, RECURRENCE = 33, 13, 25
# How many fields at the start of those last three the kernel fills in itself.
ATTENTION_INPUTS, CONVOLUTION_INPUTS, RECURRENCE_INPUTS = 10, 3, 13
NO_CORRECTION = (*NO_MATRIX, *NO_MATRIX, 0, 0)


class _AttentionFields:
    """An attention mixer's part of a `struct layer`. Its memory is the layer's KV."""

    def __init__(self, mixer: AttentionMixer) -> None:
        q, k, v, o = mixer.q, mixer.k, mixer.v, mixer.o
        self.scratch = o.inputs, max(_columns(q, k, v), o.columns)
        self.weights: Fields = (
            *(*_matrices(q, k, v), *_matrices(o)),
            *(x for norm in (mixer.q_norm, mixer.k_norm, mixer.v_norm) for x in _norm(norm)),
            *(mixer.is_gated, *(0,) * DELTA_WEIGHTS),
        )
        heads, rest = o.inputs // mixer.head_dim, (0,) * (CONVOLUTION + RECURRENCE)
        self._before, self._sizes = (0,) * ATTENTION_INPUTS, (heads, mixer.kv_heads, mixer.head_dim)
        self._after = *attention_fields(mixer.params, heads), *UNPARTITIONED, *rest

    def of_pass(self, memory: Sequence[Tensor], layout: Layout, shared: Fields) -> Fields:
        """Return the fields that change with each pass. `shared` are those of the layout."""
        (kv,), sizes = memory, self._sizes
        require(kv.shape[1::2] == sizes[1:] and len(kv) == 2)
        return *self._before, *pool_fields(kv, layout), *shared, *sizes, kv.shape[2], *self._after


class _DeltaFields:
    """A Gated DeltaNet's part of a `struct layer`. Its memory is two kinds of state."""

    def __init__(self, mixer: DeltaMixer) -> None:
        out, heads, key_dim = mixer.out, mixer.beta.outputs, mixer.key_dim
        inputs = _columns(mixer.qkv, mixer.z, mixer.beta, mixer.alpha)
        self.scratch = out.inputs, max(inputs + mixer.qkv.outputs, out.columns)
        require(all(dense_rows(x, heads) is x for x in (mixer.decay_rate, mixer.decay_bias)))
        self.weights: Fields = (
            *(0,) * ATTENTION_WEIGHTS,
            *(*_matrices(mixer.qkv, mixer.z), *_matrices(mixer.beta, mixer.alpha), *_matrices(out)),
            *(mixer.decay_rate.data_ptr(), mixer.decay_bias.data_ptr(), *_norm(mixer.norm)),
            mixer.is_tiled,
        )
        (taps, channels), value_dim = mixer.taps.shape, out.inputs // heads
        self._shapes = (taps - 1, channels), (heads, key_dim, value_dim)
        params = RecurrenceParams(key_dim**-0.5, delta_rule=True, normalizes=True)
        recurrence = recurrence_fields(heads, mixer.key_heads, key_dim, value_dim, params)
        convolution = convolution_fields(mixer.taps, None, True)
        self._before = *(0,) * (ATTENTION + CONVOLUTION_INPUTS), *convolution
        self._between = *(0,) * RECURRENCE_INPUTS, *recurrence

    def of_pass(self, memory: Sequence[Tensor], layout: Layout, shared: Fields) -> Fields:
        """Return the fields that change with each pass, for the convolution and the recurrence."""
        return (
            *(*self._before, *state_fields(memory[0], self._shapes[0], layout)),
            *(*self._between, *state_fields(memory[1], self._shapes[1], layout)),
        )


class NativeLayer(FusedLayer):
    def __post_init__(self) -> None:
        super().__post_init__()
        mixer, mlps = self.mixer, (self.mlp, self.layer_input_mlp)
        self.mixer_fields = (
            _AttentionFields(mixer) if isinstance(mixer, AttentionMixer) else _DeltaFields(mixer)
        )
        self.weight_fields: Fields = (
            *(float(self.scale), *_norm(self.before), *_norm(self.after)),
            *self.mixer_fields.weights,
            *(x for mlp in mlps for x in _mlp(mlp)),
        )
        # The floats that a row needs in each of the two scratch buffers.
        sizes = [(self.hidden, 0), self.mixer_fields.scratch]
        sizes += [(mlp.down.columns, _columns(mlp.gate, mlp.up)) for mlp in mlps if mlp]
        self.narrow, self.wide = map(max, zip(*sizes, strict=True))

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
        """Check the arguments of all layers, and only then run them.

        Each layer's weights flush the CPU caches, which makes Python between layers slow.
        """
        assert isinstance(kernels, NativeKernels)
        layers = [call.layer for call in calls if isinstance(call.layer, NativeLayer)]
        rows, hidden, rotary_dim = calls[0].layout.rows, layers[0].hidden, cos.shape[-1]
        x = dense_rows(x, hidden).clone()
        cos, sin = dense_rows(cos, rotary_dim), dense_rows(sin, rotary_dim)
        if not x.shape[:-1] == cos.shape[:-1] == sin.shape[:-1] == (1, rows):
            raise ValueError(f"{x.shape} and {cos.shape} do not match the layout's {rows} rows")
        if layer_input is not None:
            layer_input = dense_rows(layer_input, layer_input.shape[-1])
        narrow, wide = max(each.narrow for each in layers), max(each.wide for each in layers)
        scratch = kernels.scratch(rows * (narrow + wide))
        shared = {layout: layout_fields(layout) for layout in {call.layout for call in calls}}
        leading_fields = (
            *(kernels.variant, kernels.threads, x.data_ptr(), cos.data_ptr(), sin.data_ptr()),
            *(address(layer_input), scratch, scratch + 4 * rows * narrow, rows, hidden, rotary_dim),
        )
        jobs: list[Fields] = []
        for layer, (_, memory, layout, correction) in zip(layers, calls, strict=True):
            require((layer.hidden, layout.rows) == (hidden, rows))
            require(rotary_dim <= getattr(layer.mixer, "head_dim", rotary_dim))
            if mlp := layer.layer_input_mlp:
                require(layer_input is not None and layer_input.shape == (1, rows, mlp.down.inputs))
            stops_at_kv = only_kv and len(jobs) == len(layers) - 1
            pass_fields = layer.mixer_fields.of_pass(memory, layout, shared[layout])
            corrected = _correction(correction, layer, rows) if correction else NO_CORRECTION
            jobs.append(
                (*leading_fields, stops_at_kv, *corrected, *layer.weight_fields, *pass_fields)
            )
        for fields in jobs:
            _native.layer(*fields)  # type: ignore[arg-type]
        return x


def _correction(correction: QueryCorrection, layer: FusedLayer, num_rows: int) -> Fields:
    first, second, rows = correction
    require(isinstance(mixer := layer.mixer, AttentionMixer) and second.outputs == mixer.q.outputs)
    require((first.inputs, second.inputs) == (layer.hidden, first.outputs))
    require(rows.dtype == torch.int64 and rows.is_contiguous())
    require(all(0 <= row < num_rows for row in rows.tolist()))
    return *matrix_fields(first), *matrix_fields(second), rows.data_ptr(), len(rows)


def _mlp(mlp: MLP | None) -> Fields:
    if not mlp:
        return (0,) * MLP_WEIGHTS
    norms = *_norm(mlp.before), *_norm(mlp.after)
    return *norms, *_matrices(mlp.gate, mlp.up), *_matrices(mlp.down), mlp.activation


def _matrices(*matrices: Matrix | None) -> Fields:
    """Return the fields of matrices that share an input."""
    if len({matrix.weight.dtype for matrix in matrices if matrix}) > 1:
        raise ValueError("matrices that share an input must all be quantized, or of one dtype")
    return tuple(x for m in matrices for x in (matrix_fields(m) if m else NO_MATRIX))


def _norm(norm: Norm | None) -> Fields:
    if not norm:
        return 0, 0
    require(norm.weight is None or dense_rows(norm.weight, len(norm.weight)) is norm.weight)
    return address(norm.weight), float(norm.epsilon)


def _columns(*matrices: Matrix | None) -> int:
    return sum(matrix.columns for matrix in matrices if matrix)
