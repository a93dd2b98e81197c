"""Replays requests one at a time, allocating and caching the slots that the engine would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvboost.bench.simulate.traffic import TracedRequest, synthetic_tokens
from kvboost.cache.index import Chunker
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.storage import NullStorage, QuantState
from kvboost.engine.request import Request, Task
from kvboost.engine.room import Room
from kvboost.engine.sequence import RunningState
from kvboost.engine.sequence import Sequence as EngineSequence
from kvboost.options import Generation, GenerationMode, Options, RecomputeStrategy
from kvboost.reuse import Repair, Selection, find_prefix, plan_moves
from kvboost.rope import RopeScaling
from kvboost.step import RowsOutput

FIRST_OUTPUT_ID = 1 << 32  # outputs get text ids above this, which no prompt uses
MODES = GenerationMode.CHUNK_KV_REUSE, GenerationMode.PREFIX_CACHE
GENERATION = Generation()
NO_OUTPUT: Any = None  # a replay samples nothing
KV_DTYPE: Any = np.dtype(np.float16)  # only its size is read, so torch need not be imported
SPEC = KVCacheSpec.uniform(num_layers=1, kv_heads=1, head_dim=1, dtype=KV_DTYPE)


@dataclass(frozen=True)
class Outcome:
    """The hit rates at one cache size, as fractions of all prompt tokens."""

    cache_tokens: int
    found_ratio: float  # hits at any position
    used_ratio: float  # hits that are worth reusing, counted before any token is repaired
    prefix_ratio: float  # hits in a cache of the same size with prefix caching only
    refused: int  # requests that are larger than the cache


def simulate(
    trace: Sequence[TracedRequest],
    cache_tokens: int,
    options: Options,
    report: Callable[[str, float], None],
) -> Outcome:
    """Replay the requests with reuse at any position, and with prefix caching only."""
    replays = [Replay(cache_tokens, options, mode) for mode in MODES]
    for number, traced in enumerate(trace):
        if number % max(500, len(trace) // 10) == 0:
            report(f"{cache_tokens:,} tokens", number / len(trace))
        for replay in replays:
            replay.serve(traced)
    (anywhere, prefixes), total = replays, sum(map(len, trace))
    ratios = anywhere.found / total, anywhere.used / total, prefixes.used / total
    return Outcome(cache_tokens, *ratios, anywhere.refused)


class Replay:
    """Does the scheduler's bookkeeping for one request at a time, in a cache that holds no KV.

    A whole reply is cached at once, where the scheduler would take a step for each of its tokens.
    """

    def __init__(self, cache_tokens: int, options: Options, mode: GenerationMode) -> None:
        chunker = Chunker(options.chunk_size, options.chunk_strategy)
        self.cache = KVCacheManager(NullStorage(SPEC, cache_tokens), chunker, options)
        self._room = Room(self.cache, running={}, cache_kv=lambda *_: None)
        self.found = self.used = self.refused = self._outputs = 0
        self._mode = mode
        # A repaired token takes a slot just as a moved one does, so none is selected.
        self._options = replace(options, recompute_strategy=RecomputeStrategy.NONE)

    def serve(self, traced: TracedRequest) -> None:
        """Look up, allocate and cache one request, and add its hits to the totals."""
        cache, prompt = self.cache, traced.tokens()
        max_tokens = max(1, traced.output_tokens)
        request = Request(prompt, Task.GENERATE, GENERATION, self._mode, max_tokens=max_tokens)
        sequence = EngineSequence(request, NO_OUTPUT, RopeScaling())
        prefix = find_prefix(cache, sequence.lookup)
        if not self._room.fits(sequence, prefix.slots):
            self.refused += 1
            return
        matches = cache.moved_matches(sequence.lookup, len(prefix))
        plan = plan_moves(matches, len(prefix), len(prompt))
        if plan and not self._room.fits(sequence, prefix.slots, plan.source_slots):
            plan = None
        cache.record_hit(prefix, plan.chunk_ranges if plan else ())

        table = cache.open_table(prefix.slots, plan.source_slots if plan else None, QuantState.NONE)
        cache.extend(table, len(prompt) - len(prefix))
        cache.release_move_sources(table)
        repair = None
        if plan:
            repair = Repair(Selection(plan, prompt, self._options, str), len(prompt), False)
            repair.finish_operation(None)
        sequence.start(RunningState(table, prefix, repair))
        sequence.advance(sequence.num_ready_rows, RowsOutput(None))
        sequence.start_decoding()
        cache.store(sequence.computed_kv())
        if count := max_tokens - 1:  # the last output token needs no KV
            self._outputs += 1
            cache.extend(table, count)
            sequence.extend(synthetic_tokens(FIRST_OUTPUT_ID + self._outputs, count))
            sequence.advance(count, RowsOutput(None))
            cache.store(sequence.computed_kv())
        cache.free(table)
        self.found += len(prefix) + sum(len(match.slots) for match in matches)
        self.used += len(prefix) + (len(plan.found) if plan else 0)
