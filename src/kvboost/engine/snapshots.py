"""When the state of a recurrent model is kept. With any other model, this does nothing."""

from collections.abc import Collection

import numpy as np

from kvboost.cache.manager import InUse, KVCacheManager
from kvboost.engine.sequence import Sequence
from kvboost.model import ModelRunner


class Snapshotter:
    def __init__(
        self, runner: ModelRunner, cache: KVCacheManager, every: int, ends: Collection[int]
    ) -> None:
        self._runner, self._cache, self._every, self._ends = runner, cache, every, list(ends)

    def plan(self, sequence: Sequence) -> None:
        """At the ends of chunks and messages, and before the last token, which is always read."""
        if self._runner.needs_snapshots and sequence.request.stores:
            length, known = len(sequence.tokens), sequence.pending[0]
            messages = np.flatnonzero(np.isin(sequence.tokens, self._ends)) + 1
            stops = {*range(0, length, self._every), *messages.tolist(), length - 1}
            sequence.stops = sorted(stop for stop in stops if stop > known)

    def take_if_due(self, sequence: Sequence, in_use: InUse) -> None:
        if sequence.carry and sequence.stops[:1] == [sequence.carry.length]:
            del sequence.stops[0]
            self.take(sequence, in_use)

    def take(self, sequence: Sequence, in_use: InUse) -> None:
        carry = sequence.carry
        if self._runner.needs_snapshots and sequence.request.stores and carry and carry.length > 0:
            anchor = int(sequence.slots[carry.length - 1])
            self._cache.keep_snapshot(anchor, *self._runner.snapshot(carry), in_use)
