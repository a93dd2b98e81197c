"""The roofline: the least time that a workload could take at peak FLOP/s and memory bandwidth."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from kvboost.bench.speed.workloads import Workload
from kvboost.kernels import ReferenceKernels
from kvboost.kernels.pages import weight_bytes
from kvboost.model import ModelRunner
from kvboost.results import GenerationResult, TokenKind

if TYPE_CHECKING:
    from kvboost.kernels.native import NativeKernels

BYTES, ROUNDS, TRIES = 1 << 30, 10_000_000, 20  # BYTES far exceeds any CPU cache


@dataclass(frozen=True)
class Limits:
    """The machine's measured peak compute and memory bandwidth."""

    gflops: float
    gigabytes_per_second: float


def measure_limits(kernels: ReferenceKernels) -> Limits | None:
    """Measure the machine's peaks as the best of many tries, on the engine's threads.

    Return None without the native kernels.
    """
    if not kernels.is_native:
        return None
    native, data = cast("NativeKernels", kernels), weight_bytes(BYTES).view(torch.float32).fill_(1)
    peak = bandwidth = 0.0
    for _ in range(TRIES):
        start = time.perf_counter()
        operations = native.probe(data[:1], ROUNDS)
        middle = time.perf_counter()
        native.probe(data, 0)
        bandwidth = max(bandwidth, BYTES / (time.perf_counter() - middle))
        peak = max(peak, operations / (middle - start))
    return Limits(peak / 1e9, bandwidth / 1e9)


def roofline_ms(
    limits: Limits, runner: ModelRunner, workload: Workload, results: Sequence[GenerationResult]
) -> float:
    """Return the roofline time for the rows that `results` computed.

    The unit is that of the workload's timing: milliseconds of TTFT, or milliseconds per token.
    """
    config, cache_spec = runner.config, runner.cache_spec
    head_dim = cache_spec.layers[0].head_dim
    hidden, query = config.hidden_size, config.num_attention_heads * head_dim
    kv = 2 * cache_spec.kv_heads * head_dim
    layer_weights = hidden * (2 * query + kv + 3 * config.intermediate_size)
    lm_head_weights = hidden * runner.vocab_size

    def forward_pass_ms(keys_seen: Sequence[int]) -> float:
        """Return the milliseconds of a forward pass whose rows attend to `keys_seen` keys.

        The last layer computes KV for all rows, and runs in full only for those that need logits.
        """
        rows, logit_rows = len(keys_seen), len(results)
        multiply_adds = rows * ((cache_spec.num_layers - 1) * layer_weights + hidden * kv)
        multiply_adds += logit_rows * (layer_weights + lm_head_weights)
        multiply_adds += 2 * query * (cache_spec.num_layers - 1) * sum(keys_seen)
        bytes_read = (
            2 * (cache_spec.num_layers * layer_weights + lm_head_weights)
            + max(keys_seen) * cache_spec.bytes_per_token
        )
        compute_ns = 2 * multiply_adds / limits.gflops
        memory_ns = bytes_read / limits.gigabytes_per_second
        return float(max(compute_ns, memory_ns)) / 1e6

    computed = (
        np.arange(span.start, span.end) + 1
        for result in results
        for span in result.spans
        if span.kind in (TokenKind.NEW, TokenKind.REPAIRED)
    )
    prefill_ms = forward_pass_ms(np.concatenate(list(computed)).tolist())
    decode_step_ms = forward_pass_ms(
        [result.prompt_tokens + workload.new_tokens // 2 for result in results]
    )
    if workload.timed == "decoding":
        return decode_step_ms
    total_ms = prefill_ms + (workload.new_tokens - 1) * decode_step_ms
    return total_ms / (workload.new_tokens * len(results))
