"""Metrics for Prometheus and the dashboard. They never include users' text."""

import time
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvboost.results import GenerationResult, TokenKind
from kvboost.server.wire import Json

RECENT_REQUESTS = 20
LATENCY_BUCKETS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
GAUGES = {
    "running_requests": "Requests in prefill or decode",
    "waiting_requests": "Requests queued or preempted",
    "total_slots": "Capacity of the KV pool, in tokens",
    "cached_slots": "KV pool slots that hold cached tokens",
    "token_hit_rate": "Cached tokens over prompt tokens, since the cache was last reset",
    "audit_agreement": "Fraction of audited greedy outputs identical to a full prefill's",
    "audit_divergence": "Mean first-token KL divergence of audited requests from a full prefill",
}
COUNTERS = {
    "evictions": "Chunks evicted from the KV pool",
    "pauses": "Preemptions caused by a full KV pool",
}


class Metrics:
    """Records finished requests, and renders them with the engine's stats for Prometheus."""

    def __init__(self) -> None:
        self.recent: deque[Json] = deque(maxlen=RECENT_REQUESTS)
        self.saved_seconds = 0.0
        self._registry = registry = CollectorRegistry()
        common: Any = {"namespace": "kvboost", "registry": registry}
        self._ttft = Histogram(
            "time_to_first_token_seconds",
            "Time from a request's arrival to its first token",
            buckets=LATENCY_BUCKETS,
            **common,
        )
        self._tpot = Histogram(
            "time_per_output_token_seconds",
            "Mean time per output token of each request",
            buckets=LATENCY_BUCKETS,
            **common,
        )
        self._requests = Counter(
            "requests", "HTTP requests by route and status", ["route", "status"], **common
        )
        self._misses = Counter(
            "misses",
            "Finished requests that were not an exact hit, by reason",
            ["reason"],
            **common,
        )
        self._generated = Counter(
            "generated_tokens", "Output tokens of finished requests", **common
        )

    def count(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def add(self, result: GenerationResult, saved_seconds: float) -> None:
        """Record a finished request.

        `saved_seconds` estimates the prefill time that reuse saved.
        """
        self._ttft.observe(result.ttft_ms / 1000)
        if result.tokens_per_sec:
            self._tpot.observe(1 / result.tokens_per_sec)
        self._generated.inc(result.generated_tokens)
        self.saved_seconds += saved_seconds
        tokens = dict.fromkeys(TokenKind, 0)
        for span in result.spans:
            tokens[span.kind] += span.end - span.start
        if reason := result.miss_reason:
            self._misses.labels(reason).inc()
        self.recent.appendleft(
            {"time": time.time(), "ttft_ms": result.ttft_ms, "tokens": tokens, "reason": reason}
        )

    def exposition(self, stats: Json) -> bytes:
        """Return all metrics in the Prometheus text format. `stats` is from `cache_stats()`."""
        engine_collector: Any = SimpleNamespace(collect=lambda: _families(stats))
        return generate_latest(self._registry) + generate_latest(engine_collector)


def _families(stats: Json) -> Iterator[Metric]:
    for name, description in GAUGES.items():
        if stats[name] is not None:
            yield GaugeMetricFamily(f"kvboost_{name}", description, stats[name])
    for name, description in COUNTERS.items():
        yield CounterMetricFamily(f"kvboost_{name}", description, stats[name])
    kinds = CounterMetricFamily(
        "kvboost_prompt_tokens",
        "Prompt tokens by kind: exact, moved, repaired or new",
        labels=["kind"],
    )
    for kind in TokenKind:
        kinds.add_metric([kind], stats[f"{kind}_tokens"])
    held = GaugeMetricFamily(
        "kvboost_tier_tokens", "Tokens stored in each cache tier", labels=["tier"]
    )
    loaded = CounterMetricFamily(
        "kvboost_tier_loaded_tokens",
        "Tokens loaded from each cache tier into the KV pool",
        labels=["tier"],
    )
    failures = CounterMetricFamily(
        "kvboost_tier_failures", "Failed calls to each cache tier", labels=["tier"]
    )
    for name, tier in stats["tiers"].items():
        held.add_metric([name], tier["tokens"])
        loaded.add_metric([name], tier["loaded_tokens"])
        failures.add_metric([name], tier["failures"])
    yield from (kinds, held, loaded, failures)
