"""The interface of an engine under test, and KVBoost's implementation of it."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed.workloads import Workload
from kvboost.errors import KVBoostError
from kvboost.results import GenerationResult


class PeerError(KVBoostError):
    """A peer engine failed. The benchmark reports that, and goes on without it."""


@dataclass(frozen=True)
class Run:
    """What an engine under test reports about one run of a workload."""

    first_token_at: float | None  # by `perf_counter`; None for a KVBoost batch
    logits: Tensor | None  # of the first prompt's first token; None for a worker
    reused: float


class EngineUnderTest(Protocol):
    """KVBoost or a peer engine, at one setting."""

    name: str
    family: str  # the name without the setting
    caches: bool  # whether it reuses cached KV

    def supports(self, workload: Workload) -> bool: ...

    def prepare(self, workload: Workload) -> None:
        """Leave only the workload's `seen` texts in the cache. This is not timed."""

    def run(self, workload: Workload) -> Run: ...


class KVBoostEngine:
    """KVBoost as an engine under test."""

    name = family = "KVBoost"
    caches = True

    def __init__(self, engine: KVBoost) -> None:
        self._engine = engine
        # No peer engine uses speculative decoding.
        client_of(engine).core.scheduler.speculator.enabled = False
        self.results: list[GenerationResult] = []  # of the last run

    def supports(self, workload: Workload) -> bool:
        return True

    def prepare(self, workload: Workload) -> None:
        self._engine.reset_cache()
        for text in workload.seen:
            self._engine.warm(text)

    def run(self, workload: Workload) -> Run:
        engine, prompts, count = self._engine, workload.prompts, workload.new_tokens
        times: list[float] = []
        if len(prompts) > 1:
            self.results = engine.generate_batch(prompts, count, ignore_eos=True)
        else:
            keywords: Any = {
                "ignore_eos": True,
                "on_token": lambda _: times.append(time.perf_counter()),
            }
            self.results = [engine.generate(prompts[0], count, **keywords)]
        result = self.results[0]
        return Run(times[0] if times else None, result.first_token_logits, result.kv_reuse_ratio)
