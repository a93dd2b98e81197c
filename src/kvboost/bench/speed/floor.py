"""The least time that a workload could take, at the machine's measured peak and bandwidth."""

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

BYTES, ROUNDS, TRIES = 1 << 30, 10_000_000, 20  # far more bytes than a processor caches


@dataclass(frozen=True)
class Limits:
    gflops: float
    gigabytes_per_second: float


def measure_limits(kernels: ReferenceKernels) -> Limits | None:
    """The best of many tries, on the engine's threads. None without the C kernels."""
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


def floor_ms(
    limits: Limits, runner: ModelRunner, workload: Workload, results: Sequence[GenerationResult]
) -> float:
    """For the rows that `results` computed, in the unit of the workload's timing."""
    config, cache_spec = runner.config, runner.cache_spec
    hidden, query = config.hidden_size, config.num_attention_heads * cache_spec.head_dim
    kv = 2 * cache_spec.kv_heads * cache_spec.head_dim
    layer = hidden * (2 * query + kv + 3 * config.intermediate_size)
    head = hidden * runner.vocab_size

    def one_pass(keys_seen: Sequence[int]) -> float:
        """The last layer gives all rows their KV, and runs in full only for the logits."""
        rows, last = len(keys_seen), len(results)
        products = rows * ((cache_spec.num_layers - 1) * layer + hidden * kv) + last * (
            layer + head
        )
        products += 2 * query * (cache_spec.num_layers - 1) * sum(keys_seen)
        read = (
            2 * (cache_spec.num_layers * layer + head) + max(keys_seen) * cache_spec.bytes_per_token
        )
        return float(max(2 * products / limits.gflops, read / limits.gigabytes_per_second)) / 1e6

    computed = (
        np.arange(span.start, span.end) + 1
        for result in results
        for span in result.spans
        if span.kind in (TokenKind.NEW, TokenKind.REPAIRED)
    )
    reading = one_pass(np.concatenate(list(computed)).tolist())
    step = one_pass([result.prompt_tokens + workload.new_tokens // 2 for result in results])
    if workload.timed == "decoding":
        return step
    return (reading + (workload.new_tokens - 1) * step) / (workload.new_tokens * len(results))
