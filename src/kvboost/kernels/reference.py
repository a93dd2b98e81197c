"""Every kernel in plain PyTorch: its specification, its test oracle and its fallback."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvboost.arrays import Ints
from kvboost.kernels.devices import indices, upload
from kvboost.kernels.layout import Layout
from kvboost.kernels.quantized import GROUP, Code, Quantized, unpacked

BLOCK = 128  # places over which attention is reduced at a time, as in csrc/attention.h
EXPANDED = 1024  # outputs of a quantized matrix that stand as floats at a time


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, laid out for the kernels that packed them."""

    weight: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    code: Code | None = None  # if it is quantized

    @property
    def columns(self) -> int:
        """The outputs, with the padding of the C kernels."""
        return self.outputs + -self.outputs % GROUP


@dataclass(frozen=True)
class Scoring:
    """How one layer's attention weighs a row's past."""

    scale: float
    window: int | None = None
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads]: a score that takes weight and has no value


@dataclass(frozen=True)
class Part:
    """Some places of every table, from a whole BLOCK on. `layout` points at them in `layer`."""

    layer: Tensor
    layout: Layout
    places: range


class ReferenceKernels:
    """Runs on any device. Activations enter and leave every kernel in float32."""

    name, is_native = "pytorch", False

    @property
    def threads(self) -> int:
        return torch.get_num_threads()

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None) -> Matrix:  # [outputs, inputs]
        if isinstance(weight, Tensor):
            return Matrix(weight, None if bias is None else bias.to(weight), *weight.shape)
        outputs, inputs = weight.codes.shape
        bias = None if bias is None else bias.float()
        return Matrix(weight.packed(), bias, outputs, inputs, weight.code)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:  # [..., inputs]
        if not matrix.code:
            return functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias).float()
        outputs = torch.arange(matrix.outputs, device=x.device).split(EXPANDED)
        out = torch.cat([x @ self.embed(part, matrix).T for part in outputs], -1)
        return out if matrix.bias is None else out + matrix.bias

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        if not matrix.code:
            return matrix.weight[tokens].float()
        rows = unpacked(matrix.weight, matrix.code, tokens.flatten())
        return torch.unflatten(rows.expanded(), 0, tokens.shape)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:  # [..., width]
        return weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon))

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def write(self, k: Tensor, v: Tensor, layer: Tensor, layout: Layout) -> None:
        """The first half of `attend`."""
        layer[:, :, layout.written] = torch.cat([k, v]).to(layer.dtype)

    def attend(
        self,
        q: Tensor,  # [1, heads, rows, width]
        k: Tensor,  # [1, kv heads, rows, width]
        v: Tensor,  # [1, kv heads, rows, width]
        layer: Tensor,  # [2, kv heads, slots, width]
        layout: Layout,
        scoring: Scoring,
    ) -> Tensor:  # [1, rows, heads, width]
        """Write the rows' KV into the pool, then let each row attend to its own past."""
        dtype = torch.float32 if q.is_cpu else layer.dtype
        self.write(k, v, layer, layout)
        outputs = []
        for number, (index, table) in enumerate(layout.on_device):
            rows = slice(layout.row_ends[number] - len(index), layout.row_ends[number])
            keys, values = layer.index_select(2, table).to(dtype).split(1)
            queries = q[:, :, rows].to(dtype)
            seen = _seen(index, 0, len(table), scoring)
            if scoring.cap or scoring.sinks is not None:
                weights = _weights(queries[0], keys[0], seen, scoring).to(dtype)
                outputs.append((weights @ values[0, :, None]).flatten(0, 1)[None])
            else:
                outputs.append(
                    functional.scaled_dot_product_attention(
                        queries, keys, values, seen, scale=scoring.scale, enable_gqa=True
                    )
                )
            if scored_queries := layout.segments[number].scored_queries:
                weights = _weights(
                    queries[0, :, -scored_queries:], keys[0], seen[-scored_queries:], scoring
                )
                mass = layout.mass_of(number)[:, :, : len(table)]
                mass += weights.square().sum(1).transpose(0, 1)
        return torch.cat(outputs, 2).transpose(1, 2).float().contiguous()

    def attend_parts(
        self, q: Tensor, parts: Callable[[], Iterable[Part]], layout: Layout, scoring: Scoring
    ) -> Tensor:
        """As `attend`, over KV that is written already. The parts are merged by log-sum-exp."""
        kv_heads = layout.mass.shape[1]
        out = torch.unflatten(torch.zeros_like(q[0]), 0, (kv_heads, -1))
        total = torch.full_like(out[..., :1], -1e30)
        if scoring.sinks is not None:
            total[:] = scoring.sinks.view(kv_heads, -1, 1, 1)
        for _, rows, _, scores, values in _scored_parts(q, parts(), scoring):
            before = total[:, :, rows].clone()
            total[:, :, rows] = after = before.logaddexp(scores.logsumexp(-1, keepdim=True))
            out[:, :, rows] *= (before - after).exp()
            out[:, :, rows] += (scores - after).exp() @ values[:, None].float()
        watching = parts() if len(layout.mass) else ()
        for number, rows, first, scores, _ in _scored_parts(q, watching, scoring):
            if scored_queries := layout.segments[number].scored_queries:
                weights = (scores - total[:, :, rows])[:, :, -scored_queries:].exp()
                mass = layout.mass_of(number)[:, :, first : first + scores.shape[-1]]
                mass += weights.square().sum(1).transpose(0, 1)
        return out.flatten(0, 1).transpose(0, 1)[None].contiguous()

    def move(
        self,
        pool: Tensor,  # [layers, 2, kv heads, slots, width]
        source: Ints,
        target: Ints,
        cos: Tensor,  # [tokens, half the rotary width]
        sin: Tensor,
    ) -> None:
        """Copy KV from `source` to `target` slots, turning each key by its token's angles."""
        old, new = _indices(pool, source, target)
        for layer in pool:
            layer[:, :, new] = _turned(layer[:, :, old], cos, sin).to(pool.dtype)

    def sum_groups(
        self,
        pool: Tensor,
        slots: Ints,
        groups: Ints,
        cos: Tensor,
        sin: Tensor,
        sums: Tensor,  # [layers, 2, kv heads, groups, width], float32
    ) -> None:
        """Add each slot's KV to its group's sum, turning each key back by its token's angles."""
        where, group = _indices(pool, slots, groups)
        for layer, own in zip(pool, sums, strict=True):
            own.index_add_(2, group, _turned(layer[:, :, where], cos, -sin))

    def shift_groups(
        self, pool: Tensor, slots: Ints, groups: Ints, cos: Tensor, sin: Tensor, shifts: Tensor
    ) -> None:
        """The reverse: add its group's shift to each slot, turned by its token's angles."""
        where, group = _indices(pool, slots, groups)
        for layer, own in zip(pool, shifts, strict=True):
            shifted = layer[:, :, where] + _turned(own[:, :, group], cos, sin)
            layer[:, :, where] = shifted.to(pool.dtype)


def _scores(queries: Tensor, keys: Tensor, seen: Tensor, scoring: Scoring) -> Tensor:
    """[kv heads, query heads of each, rows, keys]"""
    grouped = torch.unflatten(queries, 0, (len(keys), -1))
    scores = (grouped @ keys[:, None].mT).float() * scoring.scale
    if scoring.cap:
        scores = scoring.cap * (scores / scoring.cap).tanh()
    return scores.masked_fill(~seen, -torch.inf)


def _seen(index: Tensor, first: int, count: int, scoring: Scoring) -> Tensor:  # [rows, count]
    distance = index[:, None] - torch.arange(first, first + count, device=index.device)
    return (distance >= 0) & (distance < scoring.window) if scoring.window else distance >= 0


def _scored_parts(
    q: Tensor, parts: Iterable[Part], scoring: Scoring
) -> Iterator[tuple[int, slice, int, Tensor, Tensor]]:
    """For each part and segment: its number and rows, the first place, the scores and values."""
    for part in parts:
        first, ends = part.places.start, part.layout.row_ends
        for number, (index, table) in enumerate(part.layout.on_device):
            if len(own := table[first : part.places.stop]):
                rows = slice(ends[number] - len(index), ends[number])
                keys, values = part.layer.index_select(2, own)
                seen = _seen(index, first, len(own), scoring)
                scores = _scores(q[0, :, rows], keys.float(), seen, scoring)
                yield number, rows, first, scores, values


def _weights(queries: Tensor, keys: Tensor, seen: Tensor, scoring: Scoring) -> Tensor:
    scores = _scores(queries, keys, seen, scoring)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.view(len(keys), -1, 1, 1))
    return (scores - total).exp()


def _indices(pool: Tensor, *arrays: Ints) -> list[Tensor]:
    return [indices(each, pool.device) for each in arrays]


def _turned(kv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # [2, kv heads, tokens, width]
    kv, half, cos, sin = kv.float(), cos.shape[1], upload(cos, kv.device), upload(sin, kv.device)
    x, y = kv[0, ..., :half], kv[0, ..., half : 2 * half]
    kv[0, ..., : 2 * half] = torch.cat([x * cos - y * sin, y * cos + x * sin], -1)
    return kv
