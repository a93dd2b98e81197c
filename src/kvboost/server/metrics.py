"""What Prometheus and the dashboard are told. None of it is a user's text."""

import time
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvboost.results import GenerationResult, TokenKind
from kvboost.server.wire import Json

RECENT = 20
SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
GAUGES = {
    "running_requests": "Replies being read for or generated",
    "waiting_requests": "Replies in the queue, or paused",
    "total_slots": "Tokens that the pool can hold",
    "cached_slots": "Slots of the pool that hold cached text",
    "audit_agreement": "Share of audited greedy replies that equalled a full read's",
    "audit_divergence": "Mean KL of audited first tokens from a full read's",
}
COUNTERS = {"evictions": "Chunks evicted from the pool", "pauses": "Replies paused for room"}


class Metrics:
    def __init__(self) -> None:
        self.recent: deque[Json] = deque(maxlen=RECENT)
        self.saved_seconds = 0.0
        self._registry = registry = CollectorRegistry()
        common: Any = {"namespace": "kvboost", "registry": registry}
        self._first = Histogram(
            "time_to_first_token_seconds", "From a request's arrival", buckets=SECONDS, **common
        )
        self._each = Histogram(
            "time_per_output_token_seconds", "A reply's mean", buckets=SECONDS, **common
        )
        self._generated = Counter("generated_tokens", "Tokens of finished replies", **common)

    def add(self, result: GenerationResult, saved_seconds: float) -> None:
        self._first.observe(result.ttft_ms / 1000)
        if result.tokens_per_sec:
            self._each.observe(1 / result.tokens_per_sec)
        self._generated.inc(result.generated_tokens)
        self.saved_seconds += saved_seconds
        tokens = dict.fromkeys(TokenKind, 0)
        for span in result.spans:
            tokens[span.kind] += span.end - span.start
        self.recent.appendleft({"time": time.time(), "ttft_ms": result.ttft_ms, "tokens": tokens})

    def exposition(self, stats: Json) -> bytes:
        of_engine: Any = SimpleNamespace(collect=lambda: _families(stats))
        return generate_latest(self._registry) + generate_latest(of_engine)


def _families(stats: Json) -> Iterator[Metric]:
    for name, meaning in GAUGES.items():
        if stats[name] is not None:
            yield GaugeMetricFamily(f"kvboost_{name}", meaning, stats[name])
    for name, meaning in COUNTERS.items():
        yield CounterMetricFamily(f"kvboost_{name}", meaning, stats[name])
    kinds = CounterMetricFamily("kvboost_prompt_tokens", "By kind", labels=["kind"])
    for kind in TokenKind:
        kinds.add_metric([kind], stats[f"{kind}_tokens"])
    held = GaugeMetricFamily("kvboost_tier_tokens", "Held in a tier", labels=["tier"])
    loaded = CounterMetricFamily("kvboost_tier_loaded_tokens", "Into the pool", labels=["tier"])
    failures = CounterMetricFamily("kvboost_tier_failures", "Calls that failed", labels=["tier"])
    for name, tier in stats["tiers"].items():
        held.add_metric([name], tier["tokens"])
        loaded.add_metric([name], tier["loaded_tokens"])
        failures.add_metric([name], tier["failures"])
    yield from (kinds, held, loaded, failures)
