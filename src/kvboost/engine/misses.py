"""The scheduler's part that says why a prompt was not an exact hit.

It looks only at the request's own tenant and at shared text, so that a reason cannot reveal another
tenant's text, or that it exists.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
from cachetools import LRUCache

from kvboost.arrays import Ints, common_prefix
from kvboost.cache.index import Lookup, Match, Namespace, Prefix
from kvboost.cache.manager import KVCacheManager
from kvboost.engine.request import Task
from kvboost.engine.sequence import Sequence
from kvboost.results import MissReason
from kvboost.reuse import find_prefix

MAX_TENANTS, MAX_SETTINGS = 4096, 4  # for which, and how many, recent namespaces are remembered
MIN_COMMON_TOKENS = 16  # with fewer, two texts that begin alike are taken to be unrelated
MIN_EXPLAINED_TOKENS = 24  # fewer, such as the end of a chat template, are no reason for a miss


class MissExplainer:
    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        # A tenant has a namespace for each adapter and RoPE scaling that it uses.
        self._namespaces: LRUCache[Namespace, list[Namespace]] = LRUCache(MAX_TENANTS)

    def record_start(self, sequence: Sequence) -> None:
        """Give a sequence that has just been admitted its reason, and note its namespace."""
        request, namespace = sequence.request, sequence.lookup.namespace
        is_asked = request.is_user_request or request.task is Task.DRY_RUN
        if is_asked and not sequence.output.is_prefilled:
            sequence.output.miss_reason = self._reason(sequence)
        if request.writes_cache:
            others = [x for x in self._namespaces.get(request.tenant, ()) if x != namespace]
            self._namespaces[request.tenant] = [namespace, *others][:MAX_SETTINGS]

    def _reason(self, sequence: Sequence) -> MissReason | None:
        lookup, prefix, cache = sequence.lookup, sequence.run_state.prefix, self._cache
        if not sequence.reads_cache:
            return MissReason.CACHE_OFF
        if prefix.num_exact >= lookup.max_prefix:
            return None
        new = sequence.new_positions()
        if len(new) >= MIN_EXPLAINED_TOKENS:
            if reason := _main_reason(self._still_cached(sequence, new), len(new)):
                return reason
            if cache.tiers.is_failing:
                return MissReason.TIER_DOWN
            departed: Counter[MissReason] = Counter()
            for namespace in lookup.namespaces:
                departed += cache.departures.tokens_by_reason(namespace, lookup.tokens, new)
            if reason := _main_reason(departed, len(new)):
                return reason
        is_approximate = sequence.run_state.repair or prefix.num_exact < len(prefix)
        if is_approximate or self._diverges(lookup):
            return MissReason.DIVERGED
        return MissReason.NEVER_SEEN

    def _still_cached(self, sequence: Sequence, new: Ints) -> Counter[MissReason]:
        """Count the `new` tokens that the pool has, but that this request could not use."""
        cache, lookup = self._cache, replace(sequence.lookup, allows_moved=True)
        counts: Counter[MissReason] = Counter()
        start = len(cache.exact_prefix(lookup))
        if not sequence.run_state.repair:
            may_move = sequence.lookup.allows_moved
            reason = MissReason.NOT_WORTH_MOVING if may_move else MissReason.OTHER_SETTING
            counts[reason] = _count_in(new, 0, cache.moved_matches(lookup, start))
        for namespace in self._namespaces.get(sequence.request.tenant, ()):
            if namespace != lookup.namespace:
                other = replace(lookup, namespace=namespace, shared_namespace=None)
                length = len(find_prefix(cache, other))
                count = _count_in(new, length, cache.moved_matches(other, length))
                counts[MissReason.OTHER_SETTING] = max(counts[MissReason.OTHER_SETTING], count)
        return counts

    def _diverges(self, lookup: Lookup) -> bool:
        """Return whether a cached text begins like the prompt, and then goes on differently."""
        prefix: Prefix = self._cache.exact_prefix(lookup)
        if len(prefix) < MIN_COMMON_TOKENS:
            return False
        last = prefix.chunks[-1]
        rest = lookup.tokens[last.position - lookup.offset :]
        is_inside = common_prefix(last.tokens, rest) < len(last.tokens)
        return is_inside or self._cache.index.has_children(last)


def _count_in(positions: Ints, prefix_length: int, matches: list[Match]) -> int:
    ranges = [(0, prefix_length), *((match.start, match.end) for match in matches)]
    return int(np.diff(np.searchsorted(positions, ranges)).sum())


def _main_reason(counts: Counter[MissReason], missed: int) -> MissReason | None:
    """Return the reason for the most tokens, unless they are only a tenth of those missed."""
    least = max(MIN_EXPLAINED_TOKENS, missed / 10)
    return next((reason for reason, count in counts.most_common(1) if count >= least), None)
