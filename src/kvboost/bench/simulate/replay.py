"""One request after another, taking and storing the slots that the engine would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kvboost.bench.simulate.traffic import Visit, made_up
from kvboost.cache.index import Chunker
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.tiered import TieredStore
from kvboost.engine import policy
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence as Running
from kvboost.options import GenerationMode, Options, RecomputeStrategy
from kvboost.reuse import Repair, plan_moves

FIRST_REPLY = 1 << 32  # the number of a text that no prompt has
MODES = GenerationMode.CHUNK_KV_REUSE, GenerationMode.PREFIX_CACHE
SHAPE = KVCacheSpec.uniform(num_layers=1, kv_heads=1, head_dim=1, dtype=torch.bfloat16)


@dataclass(frozen=True)
class Outcome:
    """The ratios are shares of all prompt tokens."""

    cache_tokens: int
    found_ratio: float  # at any position
    used_ratio: float  # without moves too small to pay, but before any token is repaired
    prefix_ratio: float  # by a cache of the same size that reuses only prefixes
    refused: int  # requests that are larger than the cache


def simulate(
    visits: Sequence[Visit],
    cache_tokens: int,
    options: Options,
    report: Callable[[str, float], None],
) -> Outcome:
    replays = [Replay(cache_tokens, options, mode) for mode in MODES]
    for number, visit in enumerate(visits):
        if number % max(500, len(visits) // 10) == 0:
            report(f"{cache_tokens:,} tokens", number / len(visits))
        for replay in replays:
            replay.serve(visit)
    (anywhere, prefixes), total = replays, sum(map(len, visits))
    ratios = anywhere.found / total, anywhere.used / total, prefixes.used / total
    return Outcome(cache_tokens, *ratios, anywhere.refused)


class Replay:
    def __init__(self, cache_tokens: int, options: Options, mode: GenerationMode) -> None:
        pool = KVPool(SHAPE, cache_tokens * SHAPE.bytes_per_token, torch.device("meta"))
        tiers = TieredStore(pool, Codec(SHAPE, 16, np.empty(0, np.float32)), b"", None, ())
        self.cache = KVCacheManager(
            pool, tiers, Chunker(options.chunk_size, options.chunk_strategy), options
        )
        self.found = self.used = self.refused = self._replies = 0
        self._mode = mode
        # A repaired token takes a slot as a moved one does, so none is chosen.
        self._options = replace(options, recompute_strategy=RecomputeStrategy.NONE)

    def serve(self, visit: Visit) -> None:
        cache, slots = self.cache, self.cache.pool.slots
        reply: Any = SimpleNamespace(limit=max(1, visit.reply_tokens), scores_prompt=False)
        request = Request(visit.tokens(), b"", self._mode, reply)
        if request.most_slots > slots.total:
            self.refused += 1
            return
        prefix = cache.prefix(request)
        matches = cache.matches(request, prefix)
        plan = plan_moves(matches, len(prefix), len(request.prompt))
        held = np.unique(np.append(prefix.slots, plan.sources)) if plan else prefix.slots
        if not policy.fits([policy.Claim(held, request.claimed_slots - len(prefix))], slots.total):
            plan, held = None, prefix.slots
        cache.index.touch(prefix.chunks, plan.pieces if plan else ())

        slots.share(held)
        slots.share(prefix.slots)
        fresh = cache.take(len(request.prompt) - len(prefix), lambda: [held])
        slots.release(held)
        repair = Repair(plan, request.prompt, self._options, str) if plan else None
        running = Running(request, prefix, fresh, repair)
        self._store(running)
        if count := reply.limit - 1:  # a reply's last token is never read
            self._replies += 1
            taken = cache.take(count, lambda: [running.slots])
            running.append(made_up(FIRST_REPLY + self._replies, count), taken)
            self._store(running)
        slots.release(running.slots)
        self.found += len(prefix) + sum(len(match.slots) for match in matches)
        self.used += len(prefix) + (len(plan.found) if plan else 0)

    def _store(self, running: Running) -> None:
        running.pending, running.prompt_is_read = running.pending[:0], True
        self.cache.store(running.reading())
