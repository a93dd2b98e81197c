"""The scheduler's part that decides whether a prompt uses moved text.

Approximate KV makes every later turn of its conversation approximate too, until it is healed. So a
move must save a fifth of the time of all the replies that it will make approximate.
"""

import math
import time
from dataclasses import dataclass

from kvboost.cache.index import Prefix
from kvboost.cache.manager import KVCacheManager
from kvboost.engine.healing import SLOWDOWN
from kvboost.engine.sequence import Sequence
from kvboost.results import TokenKind
from kvboost.reuse import MIN_SHARE_SAVED, MovePlan, plan_moves

MIN_EXPECTED_TURNS = 3  # a shorter conversation is treated as a prompt that stands alone
DECAY = 0.9  # of the moving averages


@dataclass(frozen=True)
class TurnCost:
    """What a later turn of a conversation takes."""

    prompt_rows: float
    output_tokens: float
    idle_seconds: float  # for which the engine had nothing to do before it

    def blended(self, new: "TurnCost") -> "TurnCost":
        pairs = zip(vars(self).values(), vars(new).values(), strict=True)
        return TurnCost(*(DECAY * old + (1 - DECAY) * value for old, value in pairs))


def is_worth_moving(
    rows_saved: int, rows: int, turns: int, cost: TurnCost, line: tuple[float, float], heals: bool
) -> bool:
    """Weigh a move in a prefill of `rows` rows, after which `turns` more turns are expected.

    `line` is a forward pass's fixed seconds and its seconds for each row.
    """
    fixed, per_row = line
    decoding = cost.output_tokens * (fixed + per_row)
    if heals:
        healed = (cost.idle_seconds + SLOWDOWN * decoding) / per_row  # rows in each turn
        left, gain = (
            rows + cost.output_tokens - healed,
            healed - cost.prompt_rows - cost.output_tokens,
        )
        if left <= 0 or gain > 0:
            turns = min(turns, math.ceil(left / gain) if left > 0 else 0)
    turn_seconds = fixed + cost.prompt_rows * per_row + decoding
    return rows_saved * per_row >= MIN_SHARE_SAVED * (rows * per_row + turns * turn_seconds)


class MovePolicy:
    """Plans moves, and learns from the traffic how long conversations are and what a turn costs."""

    def __init__(self, cache: KVCacheManager, heals: bool) -> None:
        self._cache, self._heals = cache, heals
        self._turn_cost: TurnCost | None = None
        self._last_finish = math.inf  # of any request, by `perf_counter`

    def plan(
        self, sequence: Sequence, prefix: Prefix, line: tuple[float, float] | None
    ) -> MovePlan | None:
        """Set a waiting sequence's turn, and return its moves if they are worth their loss."""
        cache, lookup, request = self._cache, sequence.lookup, sequence.request
        if not sequence.turn:
            sequence.turn = cache.turns.turn_after(prefix.slots)
            sequence.expected_turns = sequence.turn - 1  # as many again as there have been
            sequence.idle_seconds = max(0.0, request.arrival_time - self._last_finish)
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
        if not (is_exact and turns >= MIN_EXPECTED_TURNS and line and self._turn_cost):
            return plan
        rows, heals = len(lookup.tokens) - len(prefix), self._heals and request.is_user_request
        return (
            plan
            if is_worth_moving(plan.rows_saved, rows, turns, self._turn_cost, line, heals)
            else None
        )

    def record_prefill(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.writes_cache and (request.max_tokens or request.original_prompt_length):
            length = request.original_prompt_length or len(request.prompt)
            self._cache.turns.record(sequence.slots[:length], sequence.turn)

    def record_finish(self, sequence: Sequence) -> None:
        if sequence.request.background:
            return
        self._last_finish = time.perf_counter()
        output = sequence.output
        if sequence.turn > 1 and sequence.request.writes_cache and output.token_ids:
            rows = output.count(TokenKind.NEW) + output.count(TokenKind.REPAIRED)
            cost = TurnCost(rows, len(output.token_ids), sequence.idle_seconds)
            self._turn_cost = self._turn_cost.blended(cost) if self._turn_cost else cost
