"""Decides whether approximate KV saves enough to be used, and which tokens are moved."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import ChunkRange, Lookup, Match, Prefix
from kvboost.cache.manager import KVCacheManager

MIN_QUESTION_ROWS, MAX_QUESTION_ROWS = 16, 64

# Approximate KV must save this many rows, and this share of the rows left to prefill. The scoring
# pass counts against the saving, and the repair does not.
MIN_ROWS_SAVED, MIN_SHARE_SAVED = 32, 0.2


@dataclass(frozen=True)
class MovePlan:
    """Which tokens of a prompt are moved, and from where. Arrays hold positions unless noted."""

    targets: Ints  # of the moved tokens in this prompt
    source_slots: Ints  # the slot that holds each target's KV
    old_positions: Ints  # at which that KV was computed
    after_seam: Ints  # each target's distance from the start of its span
    question: Ints  # the prompt's last tokens, which are always computed
    leading: Ints  # the new tokens before the first target
    found: Ints  # the targets, and the tokens of the question that matched too
    chunk_ranges: list[ChunkRange]  # the parts of chunks that hold the sources

    @property
    def rows_saved(self) -> int:
        """The rows saved over a full prefill, before repair. The question runs twice."""
        return len(self.targets) - len(self.question)


def find_prefix(cache: KVCacheManager, lookup: Lookup) -> Prefix:
    """Return the cached KV that a prompt uses in place.

    That is its exact prefix, continued by the approximate KV of an earlier turn of the same
    conversation if that saves enough.
    """
    prefix, *shared = cache.exact_prefixes(lookup)
    if any(shared):  # a recurrent or windowed model may be able to use more of the shorter one
        prefix = max([prefix, *shared], key=lambda each: len(cache.usable_part(each, lookup)))
    if lookup.allows_moved:
        longer = cache.index.extend_prefix(lookup.namespace, lookup.tokens, prefix)
        if _saves_enough(len(longer) - len(prefix), len(lookup.tokens) - len(prefix)):
            prefix = longer
    return cache.usable_part(prefix, lookup)


def plan_moves(matches: Sequence[Match], start: int, length: int) -> MovePlan | None:
    """Plan the moves for a prompt of `length` tokens that has KV up to position `start`.

    Returns None if the rest of the prompt should be prefilled in full.
    """
    if not matches:
        return None
    found = np.concatenate([np.arange(match.start, match.end) for match in matches])
    depth = np.concatenate([np.arange(len(match.slots)) for match in matches])
    origins = np.repeat([m.origin for m in matches], [len(m.slots) for m in matches]) + depth
    sources = np.concatenate([match.slots for match in matches])

    count = int(np.searchsorted(found, length - MIN_QUESTION_ROWS))
    if not count:
        return None
    question = np.arange(max(found[count - 1] + 1, length - MAX_QUESTION_ROWS), length)
    plan = MovePlan(
        targets=found[:count],
        source_slots=sources[:count],
        old_positions=origins[:count],
        after_seam=depth[:count],
        question=question,
        leading=np.arange(start, found[0]),
        found=found,
        chunk_ranges=[part for match in matches for part in match.chunk_ranges],
    )
    return plan if _saves_enough(plan.rows_saved, length - start) else None


def _saves_enough(rows_saved: int, rows_left: int) -> bool:
    return rows_saved >= max(MIN_ROWS_SAVED, MIN_SHARE_SAVED * rows_left)
