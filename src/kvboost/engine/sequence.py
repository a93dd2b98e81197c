"""A running request: its tokens, their slots, and the rows that it still wants."""

from itertools import pairwise

import numpy as np

from kvboost.arrays import Ints
from kvboost.engine.request import Request
from kvboost.index import Lineage, Prefix, Reading
from kvboost.kernels import Segment
from kvboost.model import Output, Rows
from kvboost.results import Span, TokenKind
from kvboost.reuse import Repair
from kvboost.schedule import Claim

KINDS = list(TokenKind)
EXACT, MOVED, REPAIRED, NEW = range(len(KINDS))


class Sequence:
    """It writes only slots that it took itself, and shares those only once they are final."""

    def __init__(self, request: Request, prefix: Prefix, fresh: Ints) -> None:
        self.request = request
        self.tokens = request.prompt
        self.slots = np.concatenate([prefix.slots, fresh])
        self.pending = np.arange(len(prefix), len(self.tokens))  # positions, ascending
        self.prompt_is_read = False

        self._kinds = np.full(len(self.tokens), NEW)
        self._kinds[: len(prefix)] = MOVED
        self._kinds[: prefix.exact] = EXACT
        self._copied = np.zeros(request.most_slots, np.bool_)
        self._copied[: len(prefix)] = prefix.copied
        self._lineage = prefix.lineage
        self._trial: Repair | None = None

    def adopt(self, repair: Repair) -> None:
        """Take on the moved KV of `repair.plan`, in place of computing it."""
        plan = repair.plan
        self._kinds[plan.found] = REPAIRED
        self._kinds[plan.targets] = MOVED
        self._copied[plan.found] = True
        self._lineage = Lineage(guide_length=len(self.tokens))
        # New text before the first span is final at once, so the trial may use it.
        leading = self.pending[self.pending < plan.targets[0]]
        if repair.needs_trial:
            self._trial = repair
            self.pending = np.concatenate([leading, plan.question])
        else:
            self.pending = np.concatenate([leading, self._after_repair(repair)])

    def rows(self, count: int) -> Rows:
        """The next `count` of the pending rows."""
        positions = self.pending[:count]
        if trial := self._trial:
            watched = int(np.count_nonzero(positions >= trial.plan.question[0]))
            index = np.searchsorted(trial.visible, positions)
            segment = Segment(self.slots[trial.visible], index, watched)
        else:
            segment = Segment(self.slots, positions)
        wants_logits = count == len(self.pending) and not trial and self.request.reply is not None
        return Rows(self.tokens[positions], positions + self.request.offset, segment, wants_logits)

    def advance(self, count: int, output: Output) -> None:
        self.pending = self.pending[count:]
        if trial := self._trial:
            if output.mass is not None:
                trial.observe(output.mass)
            if not len(self.pending):
                self._trial, self.pending = None, self._after_repair(trial)

    def append(self, token: int, slot: Ints) -> None:
        self.pending = np.array([len(self.tokens)])
        self.tokens = np.append(self.tokens, np.int32(token))
        self.slots = np.concatenate([self.slots, slot])

    def claim(self) -> Claim:
        return Claim(self.slots, self.request.most_slots - len(self.slots))

    def new_positions(self) -> Ints:
        return np.flatnonzero(self._kinds == NEW)

    def spans(self) -> tuple[Span, ...]:
        edges = [0, *(np.flatnonzero(np.diff(self._kinds)) + 1).tolist(), len(self._kinds)]
        return tuple(Span(KINDS[self._kinds[a]], a, b) for a, b in pairwise(edges))

    def reading(self) -> Reading:
        """The KV that is final so far. All before the first moved token is exact."""
        end = int(self.pending[0]) if len(self.pending) else len(self.tokens)
        exact = min([end, *np.flatnonzero(self._kinds == MOVED)[:1].tolist()])
        if not self.prompt_is_read:  # half a repair is of no use to anyone
            end = exact
        copied = self._copied[:end] & (np.arange(end) >= exact)
        namespace, offset = self.request.namespace, self.request.offset
        tokens, slots = self.tokens[:end], self.slots[:end]
        return Reading(namespace, tokens, slots, exact, copied, self._lineage, offset)

    def _after_repair(self, repair: Repair) -> Ints:
        """The rows to compute from the first span on."""
        self._kinds[repair.chosen()] = REPAIRED
        first = int(repair.plan.targets[0])
        return first + np.flatnonzero(self._kinds[first:] != MOVED)
