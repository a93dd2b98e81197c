"""The Triton kernels, and what launches them. All else on a GPU is the twins'."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels.devices import indices, upload
from kvboost.kernels.gpu import attention, kv, linear
from kvboost.kernels.layout import Layout
from kvboost.kernels.quantized import GROUP
from kvboost.kernels.reference import Matrix, ReferenceKernels, Scoring

INTERPRETED: bool = triton.knobs.runtime.interpret
KEYS = 64  # at a time, for heads of up to 128 channels
PROGRAMS, SPLIT = 256, 256  # that fill a card; and the fewest keys that are worth one
SETTINGS = {"num_stages": 2}  # a third would not fit the shared memory of smaller cards
DOTS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

_interpreter = threading.Lock()  # it keeps its state in globals, and tiers load in other threads


class TritonKernels(ReferenceKernels):
    name = "triton"

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not (code := matrix.code) or not x.numel():
            return super().linear(x, matrix)
        out, rows = x.new_empty((*x.shape[:-1], matrix.outputs)), x.numel() // matrix.inputs
        tile, weight = 16 if rows <= 16 else 32, matrix.weight
        _launch(
            linear.linear,
            (triton.cdiv(rows, tile), len(weight)),
            *(x.contiguous(), weight.view(torch.int16), weight.view(torch.int32), out),
            *(rows, matrix.inputs, matrix.outputs, tile, GROUP, code.block, code.bits),
            int(code.has_zeros),
        )
        return out if matrix.bias is None else out + matrix.bias

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Tensor, layout: Layout, scoring: Scoring
    ) -> Tensor:
        self.write(k, v, layer, layout)
        (_, heads, rows, width), (_, kv_heads, slots, _) = q.shape, layer.shape
        group, wide = heads // kv_heads, max(16, triton.next_power_of_2(width))
        few = max(16, triton.next_power_of_2(group))
        queries = few if rows == len(layout.segments) else max(64, few)
        table, base, index, scored_queries, tiles = layout.for_triton(queries // group)
        longest, programs = int(layout.index.max()) + 1, len(tiles) * kv_heads
        splits = max(1, min(PROGRAMS // programs, min(longest, scoring.window or longest) // SPLIT))

        given = q[0].transpose(0, 1).contiguous(), layer, table, base, index
        sizes = heads, group, width, slots, scoring.window or longest, scoring.scale
        cap, block = float(scoring.cap or 0), KEYS if wide <= 128 else KEYS // 2
        # The interpreter holds bfloat16 as integers, and would multiply them as such.
        kind = block, wide, bool(cap), tl.float32 if INTERPRETED else DOTS[layer.dtype]
        out, lse = q.new_empty(splits, rows, heads, width), q.new_empty(splits, rows, heads)
        grid = len(tiles), kv_heads, splits
        _launch(attention.attend, grid, *given, tiles, out, lse, rows, *sizes, cap, queries, *kind)
        total = lse.logsumexp(0)
        total = total if scoring.sinks is None else total.logaddexp(scoring.sinks)
        if len(scored_queries):
            mass = layout.mass
            grid = len(scored_queries), kv_heads, triton.cdiv(mass.shape[2], block)
            own = scored_queries, total, mass, *sizes, cap, mass.shape[2], few
            _launch(attention.weigh, grid, *given, *own, *kind)
        if splits == 1 and scoring.sinks is None:
            return out
        return (out * (lse - total).exp()[..., None]).sum(0, keepdim=True)

    def move(self, pool: Tensor, source: Ints, target: Ints, cos: Tensor, sin: Tensor) -> None:
        if pool.is_cpu and not INTERPRETED:  # it has spilled to the host
            return super().move(pool, source, target, cos, sin)
        layers, _, kv_heads, slots, width = pool.shape
        tokens = (indices(each, pool.device) for each in (source, target))
        turn = (upload(each.contiguous(), pool.device) for each in (cos, sin))
        sizes = kv_heads, slots, width, cos.shape[1], triton.next_power_of_2(width)
        return _launch(kv.move, (len(source), layers * 2 * kv_heads), pool, *tokens, *turn, *sizes)

    def dequantize(
        self, halves: Sequence[Tensor], bits: int, group: int, angles: Any, out: Tensor
    ) -> None:
        """Its twin is `kv.Codec.decode`. `out` is [layers, 2, kv heads, tokens, width]."""
        layers, _, kv_heads, tokens, width = out.shape
        turn = (upload(of(angles), out.device) for of in (np.cos, np.sin))
        sizes = kv_heads, tokens, width, angles.shape[2], bits, group, triton.next_power_of_2(width)
        _launch(kv.dequantize, (tokens, layers * kv_heads), *halves, *turn, out, *sizes)


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    with torch.cuda.device(first.device) if first.is_cuda else _interpreter:
        kernel[grid](first, *arguments, **SETTINGS)
