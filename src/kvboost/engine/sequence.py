"""A running request: its tokens, their slots, and the rows that it still wants."""

import numpy as np
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.index import ComputedKV, Lineage, Prefix
from kvboost.engine.labels import Labels
from kvboost.engine.policy import Claim
from kvboost.engine.request import HEADROOM, Request
from kvboost.kernels import Segment
from kvboost.model import Carry, KVMover, Rows, RowsOutput
from kvboost.results import TokenKind
from kvboost.reuse import Repair

SCORED_ROWS = 128  # in a step, since each has logits for the whole vocabulary


class Sequence:
    """It writes only slots that it took itself, and shares those only once they are final.

    With a repair, its rows come in three runs: the new text before the first moved span, which is
    final at once; the scorer's trial; and then all that is repaired or new, with a pause
    for each correction.
    """

    def __init__(
        self,
        request: Request,
        prefix: Prefix,
        fresh: Ints,
        repair: Repair | None,
        carry: Carry | None = None,
    ) -> None:
        self.request, self.carry = request, carry
        self.stops: list[int] = []  # the lengths at which it is yet to give a snapshot, ascending
        self.tokens = request.prompt
        self.slots = np.concatenate([prefix.slots, fresh])
        self.labels = Labels(len(self.tokens), prefix, repair)
        self.prompt_is_read = False
        self.guessed = 0  # of its last tokens, during a step
        self.choosing = repair if repair and repair.scorer else None

        self._copied = np.zeros(request.most_slots, np.bool_)
        self._copied[: len(prefix)] = prefix.copied
        self._lineage = None if repair else prefix.lineage
        self.pending = self.labels.of(TokenKind.REPAIRED, TokenKind.NEW)  # positions, ascending
        if repair:
            self._copied[repair.plan.found] = True
        if repair and repair.scorer:
            self.pending = np.concatenate([repair.plan.leading, repair.scorer.trial.rows])
        self._corrections = repair.corrections() if repair and not self.choosing else []
        self._unrepaired: Tensor | None = None  # the sums of the next correction's samples

    @property
    def wanted(self) -> int:
        """How many of the pending rows may run now."""
        if self._corrections:
            return int(np.searchsorted(self.pending, self._corrections[0].end))
        count = (
            int(np.searchsorted(self.pending, self.stops[0])) if self.stops else len(self.pending)
        )
        return min(count, SCORED_ROWS) if self.request.scores_prompt else count

    def correct(self, mover: KVMover) -> None:
        """Called between steps: measures the samples before their repair, and again after it."""
        while self._corrections:
            due = self._corrections[0]
            if self._unrepaired is not None and self.wanted:
                return
            sums = mover.sum_groups(
                self.slots[due.samples], due.samples, due.sample_groups, len(due.weights)
            )
            if self._unrepaired is None:
                self._unrepaired = sums
                continue
            drift = (sums - self._unrepaired) * sums.new_tensor(due.weights)[:, None]
            mover.shift_groups(self.slots[due.receivers], due.receivers, due.receiver_groups, drift)
            self._corrections, self._unrepaired = self._corrections[1:], None

    def rows(self, count: int) -> list[Rows]:
        """The next `count` of the pending rows: in one piece, or two if they differ in depth."""
        positions = self.pending[:count]
        if not self.choosing or not self.choosing.scorer:
            ends = count == len(self.pending) and self.request.reply is not None
            logit_rows = count if self.request.scores_prompt else ends * (1 + self.guessed)
            return [self._rows(positions, Segment(self.slots, positions), logit_rows)]
        trial = self.choosing.scorer.trial
        table, index = self.slots[trial.visible], np.searchsorted(trial.visible, positions)
        scored_queries = int(np.count_nonzero(positions >= trial.scored_queries[0]))
        if not trial.early_exit:
            return [self._rows(positions, Segment(table, index, scored_queries))]
        parts = {False: slice(count - scored_queries), True: slice(count - scored_queries, count)}
        return [
            self._rows(positions[part], Segment(table, index[part]), early_exit=early_exit)
            for early_exit, part in parts.items()
            if len(positions[part])
        ]

    def advance(self, count: int, output: RowsOutput) -> None:
        """`output` is that of the last piece."""
        done, self.pending = self.pending[:count], self.pending[count:]
        reply, repair = self.request.reply, self.choosing
        if reply and reply.scores_prompt and output.logits is not None:
            reply.score(output.logits, self.tokens[done[0] + 1 : done[-1] + 2])
        if not repair or not repair.scorer:
            return
        if output.evidence is not None:
            repair.scorer.observe(done[-len(output.evidence) :], output.evidence)
        if not len(self.pending):
            self.labels.mark(repair.chosen(), TokenKind.REPAIRED)
            rows = self.labels.of(TokenKind.REPAIRED, TokenKind.NEW)
            self.choosing, self.pending = None, rows[rows >= repair.plan.targets[0]]
            self._corrections = repair.corrections()

    def append(self, tokens: Ints | list[int], slots: Ints) -> None:
        self.pending = np.arange(len(tokens)) + len(self.tokens)
        self.tokens = np.concatenate([self.tokens, tokens], dtype=np.int32)
        self.slots = np.concatenate([self.slots, slots])

    def guess(self, tokens: list[int], slots: Ints) -> None:
        own = self.pending
        self.append(tokens, slots)
        self.pending, self.guessed = np.append(own, self.pending), len(tokens)

    def reject(self, count: int) -> Ints:
        """Take back the last so many guesses, and give their slots."""
        end, slots, self.guessed = len(self.tokens) - count, self.slots, 0
        self.tokens, self.slots = self.tokens[:end], slots[:end]
        return slots[end:]

    def claim(self) -> Claim:
        return Claim(self.slots, min(HEADROOM, self.request.most_slots - len(self.slots)))

    def reading(self) -> ComputedKV:
        """The KV that is final so far. All before the first moved token is exact."""
        request = self.request
        end = int(self.pending[0]) if len(self.pending) else len(self.tokens)
        end = min(
            end, max(0, request.scaling.cacheable_length(request.rope_length) - request.offset)
        )
        if self.choosing:
            end = min(end, int(self.choosing.plan.targets[0]))
        exact = min([end, *self.labels.of(TokenKind.MOVED)[:1].tolist()])
        if not self.prompt_is_read:  # half a repair is of no use to anyone
            end = exact
        if exact < end and not self._lineage:
            self._lineage = Lineage.of(request.namespace, request.prompt, exact)
        return ComputedKV(
            request.namespace,
            self.tokens[:end],
            self.slots[:end],
            exact,
            copied=self._copied[:end] & (np.arange(end) >= exact),
            lineage=self._lineage,
            offset=request.offset,
        )

    def _rows(
        self, positions: Ints, segment: Segment, logit_rows: int = 0, early_exit: bool = False
    ) -> Rows:
        return Rows(
            tokens=self.tokens[positions],
            positions=positions + self.request.offset,
            segment=segment,
            logit_rows=logit_rows,
            early_exit=early_exit,
            adapter=self.request.adapter,
            rope_length=self.request.rope_length,
            carry=self.carry,
        )
