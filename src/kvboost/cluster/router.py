"""A Ray Serve request router that ranks replicas with `kvboost.routing.Affinity`."""

import time
from collections import Counter
from typing import Any

from cachetools import TTLCache
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvboost.routing import Affinity

# Tokens remembered per replica: before it reports its cache size, and at most.
DEFAULT_CACHE_TOKENS, MAX_CACHE_TOKENS = 100_000, 10_000_000
DISPATCH_TIMEOUT = 5  # seconds after which a request that was never sent stops counting as load


class TextRouter(RequestRouter):
    """Routes a request to the replica most likely to have its text cached, unless overloaded."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._affinity = Affinity()
        self._running: dict[str, ReplicaID] = {}  # by request id
        # Completions of requests that are not running: broadcasts, such as a scrape of /metrics,
        # and answers that came before Ray reported their routing.
        self._unmatched: TTLCache[tuple[str, ReplicaID], None] = TTLCache(4096, DISPATCH_TIMEOUT)
        self._chosen: dict[str, tuple[ReplicaID, float]] = {}  # assigned but not yet sent, and when

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        now = time.monotonic()
        self._chosen = {k: x for k, x in self._chosen.items() if x[1] > now - DISPATCH_TIMEOUT}
        load = Counter(self._running.values()) + Counter(name for name, _ in self._chosen.values())
        marks = pending_request.args[0].marks if pending_request else []
        ranked = self._affinity.ranked(marks, {name: load[name] for name in replicas})
        if pending_request:  # or Ray would retry a full set of replicas in a busy loop
            pending_request.routing_context.should_backoff = True
        if pending_request and ranked:
            self._chosen[pending_request.metadata.internal_request_id] = ranked[0], now
        return [[replicas[name]] for name in ranked]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        replica = self.curr_replicas.get(replica_id)
        tokens = (replica.routing_stats if replica else {}).get(
            "cache_tokens", DEFAULT_CACHE_TOKENS
        )
        self._affinity.sent(
            replica_id, pending_request.args[0].marks, min(tokens, MAX_CACHE_TOKENS)
        )
        self._chosen.pop(request_id := pending_request.metadata.internal_request_id, None)
        if (request_id, replica_id) not in self._unmatched:
            self._running[request_id] = replica_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if self._running.get(internal_request_id) == replica_id:
            del self._running[internal_request_id]
        else:
            self._unmatched[internal_request_id, replica_id] = None
