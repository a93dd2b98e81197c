"""The reference kernels, in plain PyTorch: the specification, test oracle and fallback."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvboost.arrays import Ints
from kvboost.kernels.devices import indices, upload
from kvboost.kernels.formats import GROUP, QuantFormat
from kvboost.kernels.layout import Layout
from kvboost.kernels.quantized import Quantized, unpack_rows
from kvboost.kernels.recurrent import RecurrenceParams, convolve_chunk, recur_chunk, scan

BLOCK = 128  # keys over which attention is reduced at a time, as in csrc/attention.h
DEQUANTIZE_ROWS = 1024  # outputs of a quantized matrix that are dequantized at a time


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in the layout of the kernels that packed them."""

    weight: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    quant_format: QuantFormat | None = None  # None if it is not quantized

    @property
    def columns(self) -> int:
        """The number of outputs, including the padding of the C kernels."""
        return self.outputs + -self.outputs % GROUP


@dataclass(frozen=True, eq=False)
class MatrixGroups:
    """Matrices of one shape that each multiply their own rows, as experts do."""

    matrices: Sequence[Matrix]


class Activation(IntEnum):
    """The element-wise functions, numbered as in csrc/kernels.h."""

    SILU, GELU_TANH, SIGMOID, SOFTPLUS = range(4)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
    Activation.SOFTPLUS: functional.softplus,
}


@dataclass(frozen=True)
class AttentionParams:
    """The parameters of one layer's attention."""

    scale: float
    window: int | None = None  # of sliding-window attention
    cap: float | None = None  # soft cap: a score becomes cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads]: attention sinks, which take weight but have no value
    is_chunked: bool = False  # the window does not slide, but starts at each multiple of its length


@dataclass(frozen=True)
class Part:
    """One partition of the context, for attention over KV that is fetched piece by piece.

    It covers the entries `span` of every slot table, and starts at a multiple of BLOCK. `layout`
    points at their KV in `layer`, which is [2, kv heads, slots, head_dim].
    """

    layer: Tensor
    layout: Layout
    span: range


class ReferenceKernels:
    """Kernels that run on any device, and the base class of the faster ones.

    Activations enter and leave every kernel in float32.
    """

    name, is_native, is_triton = "pytorch", False, False

    @property
    def arithmetic(self) -> str:
        """The name that keys stored KV. Kernels that share it give the same bits."""
        return self.name

    @property
    def legacy_arithmetic(self) -> str:
        """The `arithmetic` of the kernels that the first release chose in place of these."""
        return self.arithmetic

    @property
    def threads(self) -> int:
        return torch.get_num_threads()

    def keeps_packed(self, quant_format: QuantFormat, device: torch.device) -> bool:
        """Return whether weights of a format should stay quantized, rather than be expanded.

        The reference decodes a matrix at each use, which is too slow for all but plain integers.
        On MPS that takes hundreds of launches for any matrix.
        """
        is_plain = not (quant_format.high or quant_format.codebook or quant_format.offset == "min")
        return is_plain and device.type != "mps"

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None, memory: Tensor | None = None
    ) -> Matrix:
        """Convert a weight, [outputs, inputs], to the layout that `linear` and `embed` read.

        Native kernels put it at the start of `memory`, if that is given.
        """
        if isinstance(weight, Tensor):
            return Matrix(weight, None if bias is None else bias.to(weight), *weight.shape)
        outputs, inputs = weight.shape
        bias = None if bias is None else bias.float()
        return Matrix(weight.pack(), bias, outputs, inputs, weight.quant_format)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:  # [..., inputs]
        if not matrix.quant_format:
            return functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias).float()
        outputs = torch.arange(matrix.outputs, device=x.device).split(DEQUANTIZE_ROWS)
        out = torch.cat([x @ self.embed(part, matrix).T for part in outputs], -1)
        return out if matrix.bias is None else out + matrix.bias

    def grouped_linear(self, x: Tensor, counts: Ints, groups: MatrixGroups) -> Tensor:
        """Multiply the first `counts[0]` rows of `x` by the first matrix, the next by the next."""
        pairs = zip(x.split(counts.tolist()), groups.matrices, strict=True)
        return torch.cat([self.linear(rows, matrix) for rows, matrix in pairs if len(rows)])

    def batched_linear(self, x: Tensor, groups: MatrixGroups) -> Tensor:  # [matrices, rows, inputs]
        """Multiply `x[n]` by matrix `n`, for every `n`."""
        count, rows, _ = x.shape
        return self.grouped_linear(x.flatten(0, 1), np.full(count, rows), groups).view(
            count, rows, -1
        )

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:  # [...] to [..., inputs]
        if not matrix.quant_format:
            return matrix.weight[tokens].float()
        rows = unpack_rows(matrix.weight, matrix.quant_format, tokens.flatten())
        return torch.unflatten(rows.dequantize(), 0, tokens.shape)

    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:  # [..., hidden]
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
        return normed if weight is None else weight * normed

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        return ACTIVATIONS[kind](x)

    def convolve(
        self,
        x: Tensor,  # [rows, channels]
        weight: Tensor,  # [taps, channels]
        bias: Tensor | None,
        has_silu: bool,
        states: Tensor,  # [state slots, taps - 1, channels]
        layout: Layout,
    ) -> Tensor:
        """Convolve each channel causally by itself. The state is a sequence's last inputs."""
        out = scan(lambda rows, state: convolve_chunk(x[rows], weight, state), states, layout)
        out = out if bias is None else out + bias
        return functional.silu(out) if has_silu else out

    def recur(
        self,
        q: Tensor,  # [rows, key heads, key_dim]
        k: Tensor,
        v: Tensor,  # [rows, heads, value_dim]
        log_decay: Tensor,  # [rows, heads]
        beta: Tensor,
        params: RecurrenceParams,
        states: Tensor,  # [state slots, heads, key_dim, value_dim]
        layout: Layout,
    ) -> Tensor:  # [rows, heads, value_dim]
        """Run linear attention. Each row does this to a head's state S, and outputs `q @ S`:

        S *= exp(log_decay)
        S += outer(k, beta * (v - k @ S))    with the delta rule
        S += outer(k, beta * v)              without it
        """

        def advance(rows: slice, state: Tensor) -> tuple[Tensor, Tensor]:
            return recur_chunk(
                q[rows], k[rows], v[rows], log_decay[rows], beta[rows], params, state
            )

        return scan(advance, states, layout)

    def write(self, k: Tensor, v: Tensor, layer: Tensor, layout: Layout) -> None:
        """Write the rows' KV into the pool without attending. The shapes are those of `attend`."""
        layer[:, :, layout.written] = torch.cat([k, v][: len(layer)]).to(layer.dtype)

    def attend(
        self,
        q: Tensor,  # [1, heads, rows, head_dim]
        k: Tensor | None,  # [1, kv heads, rows, head_dim]
        v: Tensor | None,
        layer: Tensor,  # [planes, kv heads, slots, head_dim]
        layout: Layout,
        params: AttentionParams,
    ) -> Tensor:  # [1, rows, heads, head_dim]
        """Write the rows' KV into the pool, then compute causal attention for each row.

        `k` and `v` are None if another layer has written them. `layer` has a plane of keys and one
        of values, or a single plane of latents, which serve as both.
        """
        dtype = torch.float32 if q.is_cpu else layer.dtype
        if k is not None and v is not None:
            self.write(k, v, layer, layout)
        outputs = []
        for number, (index, table) in enumerate(layout.on_device):
            rows = slice(layout.row_ends[number] - len(index), layout.row_ends[number])
            visible = layer.index_select(2, table).to(dtype)
            keys, values = visible[:1], visible[-1:]
            queries = q[:, :, rows].to(dtype)
            mask = _causal_mask(index, 0, len(table), params)
            if params.cap or params.sinks is not None:
                weights = _attention_weights(queries[0], keys[0], mask, params).to(dtype)
                outputs.append((weights @ values[0, :, None]).flatten(0, 1)[None])
            else:
                outputs.append(
                    functional.scaled_dot_product_attention(
                        queries, keys, values, mask, scale=params.scale, enable_gqa=True
                    )
                )
            if scored_queries := layout.segments[number].scored_queries:
                weights = _attention_weights(
                    queries[0, :, -scored_queries:], keys[0], mask[-scored_queries:], params
                )
                attention_scores = layout.scores_of(number)[:, : layer.shape[1], : len(table)]
                attention_scores += _squared(weights, attention_scores)
        return torch.cat(outputs, 2).transpose(1, 2).float().contiguous()

    def attend_parts(
        self,
        q: Tensor,
        parts: Callable[[], Iterable[Part]],
        layout: Layout,
        params: AttentionParams,
    ) -> Tensor:
        """Compute attention as `attend` does, over KV that is already written and comes in parts.

        The parts are merged by log-sum-exp. Scored queries take a second pass over them.
        """
        kv_heads = layout.attention_scores.shape[1]
        out = torch.unflatten(torch.zeros_like(q[0]), 0, (kv_heads, -1))
        lse = torch.full_like(out[..., :1], -1e30)
        if params.sinks is not None:
            lse[:] = params.sinks.view(kv_heads, -1, 1, 1)
        for _, rows, _, scores, values in _scored_parts(q, parts(), params):
            before = lse[:, :, rows].clone()
            lse[:, :, rows] = after = before.logaddexp(scores.logsumexp(-1, keepdim=True))
            out[:, :, rows] *= (before - after).exp()
            out[:, :, rows] += (scores - after).exp() @ values[:, None].float()
        scoring_parts = parts() if len(layout.attention_scores) else ()
        for number, rows, first, scores, _ in _scored_parts(q, scoring_parts, params):
            if scored_queries := layout.segments[number].scored_queries:
                weights = (scores - lse[:, :, rows])[:, :, -scored_queries:].exp()
                attention_scores = layout.scores_of(number)[:, :, first : first + scores.shape[-1]]
                attention_scores += _squared(weights, attention_scores)
        return out.flatten(0, 1).transpose(0, 1)[None].contiguous()

    def move(
        self,
        pool: Tensor,  # [layers, planes, kv heads, slots, head_dim]
        source: Ints,
        target: Ints,
        cos: Tensor,  # [tokens, rotary_dim / 2]
        sin: Tensor,
    ) -> None:
        """Copy KV from `source` to `target` slots, rotating each key by its token's angles."""
        old, new = _indices(pool, source, target)
        for layer in pool:
            layer[:, :, new] = _rotate_keys(layer[:, :, old], cos, sin).to(pool.dtype)

    def sum_groups(
        self,
        pool: Tensor,
        slots: Ints,
        groups: Ints,
        cos: Tensor,
        sin: Tensor,
        sums: Tensor,  # [layers, planes, kv heads, groups, head_dim], float32
    ) -> None:
        """Add each slot's KV to its group's sum, undoing the RoPE rotation of each key."""
        slot, group = _indices(pool, slots, groups)
        # A product, because `index_add_` on a GPU sums in a different order in each run.
        members = (torch.arange(sums.shape[3], device=pool.device)[:, None] == group).float()
        for layer, layer_sums in zip(pool, sums, strict=True):
            layer_sums += members @ _rotate_keys(layer[:, :, slot], cos, -sin)

    def shift_groups(
        self, pool: Tensor, slots: Ints, groups: Ints, cos: Tensor, sin: Tensor, shifts: Tensor
    ) -> None:
        """Add its group's shift to each slot's KV, with keys rotated by the token's angles."""
        slot, group = _indices(pool, slots, groups)
        for layer, layer_shifts in zip(pool, shifts, strict=True):
            shifted = layer[:, :, slot] + _rotate_keys(layer_shifts[:, :, group], cos, sin)
            layer[:, :, slot] = shifted.to(pool.dtype)


def round_to_int8(x: Tensor) -> Tensor:  # [..., a multiple of 32]
    """Return activations as the CPU kernels round them, before a product with quantized weights."""
    blocks = torch.unflatten(x, -1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks * (1 / scales)).round() * scales).flatten(-2)


def _scores(queries: Tensor, keys: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """Return masked attention logits: [kv heads, query heads per kv head, rows, keys]."""
    grouped = torch.unflatten(queries, 0, (len(keys), -1))
    scores = (grouped @ keys[:, None].mT).float() * params.scale
    if params.cap:
        scores = params.cap * (scores / params.cap).tanh()
    return scores.masked_fill(~mask, -torch.inf)


def _causal_mask(
    index: Tensor, first: int, count: int, params: AttentionParams
) -> Tensor:  # [rows, count]
    distance = index[:, None] - torch.arange(first, first + count, device=index.device)
    if not params.window:
        return distance >= 0
    seen = index[:, None] % params.window + 1 if params.is_chunked else params.window
    return (distance >= 0) & (distance < seen)


def _scored_parts(
    q: Tensor, parts: Iterable[Part], params: AttentionParams
) -> Iterator[tuple[int, slice, int, Tensor, Tensor]]:
    """Yield (segment number, rows, first table entry, logits, values) for each part and segment."""
    for part in parts:
        first, ends = part.span.start, part.layout.row_ends
        for number, (index, table) in enumerate(part.layout.on_device):
            if len(slots := table[first : part.span.stop]):
                rows = slice(ends[number] - len(index), ends[number])
                keys, values = part.layer.index_select(2, slots)
                mask = _causal_mask(index, first, len(slots), params)
                scores = _scores(q[0, :, rows], keys.float(), mask, params)
                yield number, rows, first, scores, values


def _attention_weights(
    queries: Tensor, keys: Tensor, mask: Tensor, params: AttentionParams
) -> Tensor:
    scores = _scores(queries, keys, mask, params)
    lse = scores.logsumexp(-1, keepdim=True)
    if params.sinks is not None:
        lse = lse.logaddexp(params.sinks.view(len(keys), -1, 1, 1))
    return (scores - lse).exp()


def _squared(weights: Tensor, like: Tensor) -> Tensor:  # to [rows, kv heads, entries]
    """Sum the squared attention weights of each KV head's queries, without the table's padding."""
    return weights.square().sum(1).transpose(0, 1)[..., : like.shape[2]]


def _indices(pool: Tensor, *arrays: Ints) -> list[Tensor]:
    return [indices(array, pool.device) for array in arrays]


def _rotate_keys(kv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # [planes, ..., head_dim]
    kv, half, cos, sin = kv.float(), cos.shape[1], upload(cos, kv.device), upload(sin, kv.device)
    x, y = kv[0, ..., :half], kv[0, ..., half : 2 * half]
    kv[0, ..., : 2 * half] = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
    return kv
