"""Launchers of the Triton kernels. Every other operation on a GPU uses the reference kernels."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels.devices import indices, upload
from kvboost.kernels.formats import GROUP, Plane
from kvboost.kernels.gpu import attention, compat, kv, linear
from kvboost.kernels.layout import Layout
from kvboost.kernels.reference import AttentionParams, Matrix, ReferenceKernels

INTERPRETED: bool = triton.knobs.runtime.interpret
KEYS_PER_BLOCK = 64  # for a head_dim of up to 128
MAX_HEAD_DIM = 256  # a tile of wider heads would overflow the shared memory
PROGRAMS = 256  # enough to fill a GPU
SPLIT = 256  # the fewest keys that are worth a program of their own
LAUNCH_OPTIONS = {"num_stages": 2}  # a third stage would overflow the shared memory of smaller GPUs
DOT_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

# Triton's interpreter keeps its state in globals, and tiers load KV in other threads.
_interpreter_lock = threading.Lock()

if INTERPRETED:
    compat.fix_interpreter_loop_bounds()


class TritonKernels(ReferenceKernels):
    """The GPU kernels: attention, quantized matmul, and the moving and dequantizing of KV."""

    name = "triton"

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not (quant := matrix.quant_format) or not x.numel():
            return super().linear(x, matrix)
        out, rows = x.new_empty((*x.shape[:-1], matrix.outputs)), x.numel() // matrix.inputs
        tile, weight = 16 if rows <= 16 else 32, matrix.weight
        starts = {name: field.start for name, field in quant.fields.items()}
        codebook = _codebook(quant.codebook, x.device)
        _launch(
            linear.linear,
            (triton.cdiv(rows, tile), len(weight)),
            *(x.contiguous(), weight, weight.view(quant.scale_dtype), codebook, out),
            *(rows, matrix.inputs, matrix.outputs, tile, GROUP),
            *(quant.block, quant.sub_block, quant.block_bytes, quant.scale_dtype.itemsize),
            *(quant.sub_scale_bits, bool(quant.codebook), *quant.low, *(quant.high or Plane(0))),
            *(starts.get(x, 0) for x in ("min", "zero", "sub_scales", "sub_mins", "high", "low")),
        )
        return out if matrix.bias is None else out + matrix.bias

    def attend(
        self,
        q: Tensor,  # [1, heads, rows, head_dim]
        k: Tensor | None,  # [1, kv heads, rows, head_dim]
        v: Tensor | None,
        layer: Tensor,  # [planes, kv heads, slots, head_dim]
        layout: Layout,
        params: AttentionParams,
    ) -> Tensor:  # [1, rows, heads, head_dim]
        (_, heads, rows, head_dim), (planes, kv_heads, slots, _) = q.shape, layer.shape
        scores_differ = layout.score_ends[-1] and layout.attention_scores.shape[1] != kv_heads
        if planes == 1 or head_dim > MAX_HEAD_DIM or scores_differ or params.is_chunked:
            return super().attend(q, k, v, layer, layout, params)
        if k is not None and v is not None:
            self.write(k, v, layer, layout)
        group, padded_dim = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
        min_queries = max(16, triton.next_power_of_2(group))
        queries = min_queries if rows == len(layout.segments) else max(64, min_queries)
        table, base, index, scored_rows, tiles = layout.for_triton(queries // group)
        longest, programs = int(layout.index.max()) + 1, len(tiles) * kv_heads
        splits = max(1, min(PROGRAMS // programs, min(longest, params.window or longest) // SPLIT))

        inputs = q[0].transpose(0, 1).contiguous(), layer, table, base, index
        sizes = heads, group, head_dim, slots, params.window or longest, params.scale
        cap = float(params.cap or 0)
        block = KEYS_PER_BLOCK if padded_dim <= 128 else KEYS_PER_BLOCK // 2
        # The interpreter holds bfloat16 as integers, and would multiply them as such.
        constants = (
            block,
            padded_dim,
            bool(cap),
            tl.float32 if INTERPRETED else DOT_DTYPES[layer.dtype],
        )
        out, lse = q.new_empty(splits, rows, heads, head_dim), q.new_empty(splits, rows, heads)
        grid = len(tiles), kv_heads, splits
        _launch(
            attention.attend, grid, *inputs, tiles, out, lse, rows, *sizes, cap, queries, *constants
        )
        total = lse.logsumexp(0)
        total = total if params.sinks is None else total.logaddexp(params.sinks)
        if len(scored_rows):
            attention_scores = layout.attention_scores
            grid = len(scored_rows), kv_heads, triton.cdiv(attention_scores.shape[2], block)
            score_arguments = (
                scored_rows,
                total,
                attention_scores,
                *sizes,
                cap,
                attention_scores.shape[2],
                min_queries,
            )
            _launch(attention.add_scores, grid, *inputs, *score_arguments, *constants)
        if splits == 1 and params.sinks is None:
            return out
        return (out * (lse - total).exp()[..., None]).sum(0, keepdim=True)

    def move(self, pool: Tensor, source: Ints, target: Ints, cos: Tensor, sin: Tensor) -> None:
        is_offloaded, holds_latents = pool.is_cpu and not INTERPRETED, pool.shape[1] == 1
        if is_offloaded or holds_latents:
            return super().move(pool, source, target, cos, sin)
        layers, _, kv_heads, slots, head_dim = pool.shape
        tokens = (indices(x, pool.device) for x in (source, target))
        rotation = (upload(x.contiguous(), pool.device) for x in (cos, sin))
        sizes = kv_heads, slots, head_dim, cos.shape[1], triton.next_power_of_2(head_dim)
        return _launch(
            kv.move, (len(source), layers * 2 * kv_heads), pool, *tokens, *rotation, *sizes
        )

    def dequantize(
        self, encoded: Sequence[Tensor], bits: int, group: int, angles: Any, out: Tensor
    ) -> None:
        """Decode quantized keys and values into `out`: [layers, 2, kv heads, tokens, head_dim].

        The reference is `Codec.decode` in `cache/store/codec.py`.
        """
        layers, _, kv_heads, tokens, head_dim = out.shape
        rotation = (upload(function(angles), out.device) for function in (np.cos, np.sin))
        sizes = (
            kv_heads,
            tokens,
            head_dim,
            angles.shape[2],
            bits,
            group,
            triton.next_power_of_2(head_dim),
        )
        _launch(kv.dequantize, (tokens, layers * kv_heads), *encoded, *rotation, out, *sizes)


@cache
def _codebook(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values or [0], dtype=torch.int32, device=device)


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    with torch.cuda.device(first.device) if first.is_cuda else _interpreter_lock:
        kernel[grid](first, *arguments, **LAUNCH_OPTIONS)
