"""The scheduler's part that decides whether a prompt uses moved text.

Approximate KV makes every later turn of its conversation approximate too, until it is healed. So a
move must save a fifth of the time of all the replies that it will make approximate.
"""

import math
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean, median

from cachetools import LRUCache

from kvboost.cache.index import Namespace, Prefix
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.store.tiered import PRIVATE
from kvboost.engine.healing import SLOWDOWN
from kvboost.engine.sequence import Sequence
from kvboost.results import TokenKind
from kvboost.reuse import MIN_SHARE_SAVED, MovePlan, plan_moves

MIN_EXPECTED_TURNS = 3  # with fewer still to come, a prompt is treated as standing alone
RECENT_TURNS = 16  # from which the cost of a turn is estimated

PassCost = tuple[float, float]  # a forward pass's fixed seconds, and its seconds for each row


@dataclass(frozen=True)
class TurnCost:
    """What a later turn of a conversation takes."""

    prompt_rows: float
    output_tokens: float
    idle_seconds: float  # for which the engine had nothing to do before it

    @classmethod
    def typical(cls, turns: Collection["TurnCost"]) -> "TurnCost":
        """Average recent turns. Idle time is a median, since one pause says little of the next."""
        rows, outputs = fmean(x.prompt_rows for x in turns), fmean(x.output_tokens for x in turns)
        return cls(rows, outputs, median(x.idle_seconds for x in turns))


def is_worth_moving(
    rows_saved: int, rows: int, turns: int, cost: TurnCost, pass_cost: PassCost, heals: bool
) -> bool:
    """Weigh a move in a prefill of `rows` rows, after which `turns` more turns are expected."""
    fixed, per_row = pass_cost
    decoding = cost.output_tokens * (fixed + per_row)
    if heals:
        healed_per_turn = (cost.idle_seconds + SLOWDOWN * decoding) / per_row
        unhealed = rows + cost.output_tokens - healed_per_turn  # when the next turn arrives
        progress = healed_per_turn - cost.prompt_rows - cost.output_tokens
        if unhealed <= 0:
            turns = 0
        elif progress > 0:
            turns = min(turns, math.ceil(unhealed / progress))
    turn_seconds = fixed + cost.prompt_rows * per_row + decoding
    return rows_saved * per_row >= MIN_SHARE_SAVED * (rows * per_row + turns * turn_seconds)


class MovePolicy:
    """Plans moves, and learns from the traffic how long conversations are and what a turn costs."""

    def __init__(self, cache: KVCacheManager, heals: bool) -> None:
        self._cache, self._heals = cache, heals
        self.reset()

    def reset(self) -> None:
        self._recent_turns: deque[TurnCost] = deque(maxlen=RECENT_TURNS)
        # Audits and benchmarks run in private namespaces, and must not sway real requests.
        self._private_turns: LRUCache[Namespace, deque[TurnCost]] = LRUCache(4)
        self._idle_since = math.inf  # by `perf_counter`

    def plan(
        self, sequence: Sequence, prefix: Prefix, pass_cost: PassCost | None
    ) -> MovePlan | None:
        """Set a waiting sequence's turn, and return its moves if they are worth their loss."""
        cache, lookup, request = self._cache, sequence.lookup, sequence.request
        if not sequence.turn:
            sequence.turn = cache.turns.turn_after(prefix.slots)
            sequence.expected_turns = sequence.turn - 1  # as many again as there have been
        if request.is_user_request and self._idle_since < math.inf:
            sequence.idle_seconds = max(0.0, request.arrival_time - self._idle_since)
            self._idle_since = math.inf
        if not sequence.reads_cache:
            return None
        start = len(prefix)
        if cache.recurrent or cache.windows:  # the rest of a cached prefix is replayed exactly
            start = max(start, len(cache.exact_prefix(lookup)))
        plan = plan_moves(cache.moved_matches(lookup, start), len(prefix), len(lookup.tokens))
        if not plan:
            return None
        # Text from a long conversation, such as an agent's instructions, predicts another.
        turns = max(sequence.turn, cache.turns.typical_turns(plan.source_slots)) - 1
        sequence.expected_turns, is_exact = turns, prefix.num_exact == len(prefix)
        recent = self._turns_like(sequence)
        if not (is_exact and turns >= MIN_EXPECTED_TURNS and pass_cost and recent):
            return plan
        rows, cost = len(lookup.tokens) - len(prefix), TurnCost.typical(recent)
        is_worth = is_worth_moving(plan.rows_saved, rows, turns, cost, pass_cost, self._heals)
        return plan if is_worth else None

    def record_prefill(self, sequence: Sequence) -> None:
        """Mark a prompt's slots with its turn, so that the next turn can be recognized."""
        request = sequence.request
        if request.writes_cache and (request.max_tokens or request.original_prompt_length):
            length = request.original_prompt_length or len(request.prompt)
            self._cache.turns.record(sequence.slots[:length], sequence.turn)

    def record_finish(self, sequence: Sequence, is_idle: bool) -> None:
        """Record what a later turn cost. `is_idle` says that no foreground sequence is left."""
        request, output = sequence.request, sequence.output
        if request.is_user_request and is_idle:
            self._idle_since = time.perf_counter()
        if (
            sequence.turn > 1
            and request.writes_cache
            and output.token_ids
            and not request.background
        ):
            rows = output.count(TokenKind.NEW) + output.count(TokenKind.REPAIRED)
            cost = TurnCost(rows, len(output.token_ids), sequence.idle_seconds)
            self._turns_like(sequence).append(cost)

    def _turns_like(self, sequence: Sequence) -> deque[TurnCost]:
        if not (tenant := sequence.request.tenant).startswith(PRIVATE):
            return self._recent_turns
        return self._private_turns.setdefault(tenant, deque(maxlen=RECENT_TURNS))
