"""The repair of one prompt, as a state machine that names what to run and takes the results.

The stages come in this order:

1. MOVE.
2. SCORE, unless the strategy has no choice to make.
3. MEASURE_DRIFT, RECOMPUTE and CORRECT_DRIFT, once for each drift correction. There may be none.
4. RECOMPUTE, for the rest of the prompt.
5. DONE.
"""

from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvboost.arrays import Ints
from kvboost.reuse.drift import MAX_GAP_TOKENS, DriftCorrection, plan_corrections
from kvboost.reuse.scorers import ScoringPass
from kvboost.reuse.selection import Selection
from kvboost.step import CorrectDrift, MoveKV, SlotGroups, SumKV


class Stage(Enum):
    MOVE = auto()  # copy the matched KV into the sequence's slots, rotating its keys
    SCORE = auto()  # prefill the new tokens before the first match, then run the scoring pass
    MEASURE_DRIFT = auto()  # sum the KV of tokens that are about to be repaired
    RECOMPUTE = auto()  # compute repaired and new tokens in order, up to the next correction
    CORRECT_DRIFT = auto()  # shift unrepaired KV by the change that the repair made nearby
    DONE = auto()


class Repair:
    """Takes a prompt with moved text from its `MovePlan` to complete KV.

    Each stage asks either for one `kv_operation` or for `ready_rows`. The scheduler runs that, and
    reports back through `finish_operation` or `finish_rows`.
    """

    def __init__(
        self,
        selection: Selection,
        prompt_length: int,
        corrects_drift: bool,
        pass_cost_in_rows: int = 0,
    ) -> None:
        """`pass_cost_in_rows` is what one more forward pass costs, or 0 if that is not known."""
        self._pass_cost_in_rows = pass_cost_in_rows
        self._max_gap = max(MAX_GAP_TOKENS, pass_cost_in_rows)
        self.plan, self.stage = selection.plan, Stage.MOVE
        self.repaired = selection.certain()  # positions; the scorer's choices join after SCORE
        self._selection, self._prompt_length = selection, prompt_length
        self._corrects_drift = corrects_drift and selection.corrects_drift
        self._pending = self.plan.leading  # the positions still to compute in this stage, ascending
        self._corrections: list[DriftCorrection] = []
        self._baseline: Any = None

    @property
    def saves_time(self) -> bool:
        """Whether the rows that are not computed pay for the passes that the repair adds."""
        selection, gaps = self._selection, np.diff(self.plan.targets) > self._max_gap
        passes = bool(selection.scorer) + self._corrects_drift * (1 + np.count_nonzero(gaps))
        rows_saved = self.plan.rows_saved - selection.budget
        return not self._pass_cost_in_rows or bool(rows_saved > passes * self._pass_cost_in_rows)

    @property
    def scoring_pass(self) -> ScoringPass | None:
        """The scoring pass, until it has run."""
        scorer = self._selection.scorer
        return scorer.scoring_pass if scorer and self.stage in (Stage.MOVE, Stage.SCORE) else None

    @property
    def num_repairs_not_chosen(self) -> int:
        """The fewest tokens that the scorer has yet to add to `repaired`."""
        return max(0, self._selection.budget - len(self.repaired))

    @property
    def computed_length(self) -> int:
        """The length of the prompt's prefix that has no row left to compute."""
        end = self.plan.targets[0] if self.scoring_pass else self._prompt_length
        return int(min([end, *self._pending[:1]]))

    @property
    def unrepaired(self) -> Ints:
        """The positions whose KV stays approximate, as far as that is decided."""
        return np.setdiff1d(self.plan.targets, self.repaired, assume_unique=True)

    @property
    def ready_rows(self) -> Ints:
        """The positions that may be computed now, in order."""
        if self.stage is Stage.RECOMPUTE and self._corrections:
            return self._pending[: np.searchsorted(self._pending, self._corrections[0].end)]
        return self._pending if self.stage in (Stage.SCORE, Stage.RECOMPUTE) else self._pending[:0]

    def kv_operation(self, slots: Ints) -> MoveKV | SumKV | CorrectDrift | None:
        """Return the operation on the sequence's `slots` that this stage needs, if any."""
        if self.stage is Stage.MOVE:
            plan = self.plan
            return MoveKV(plan.source_slots, slots[plan.targets], plan.old_positions, plan.targets)
        if self.stage not in (Stage.MEASURE_DRIFT, Stage.CORRECT_DRIFT):
            return None
        due = self._corrections[0]
        samples = SlotGroups(slots[due.samples], due.samples, due.sample_groups)
        if self.stage is Stage.MEASURE_DRIFT:
            return SumKV(samples, len(due.weights))
        receivers = SlotGroups(slots[due.receivers], due.receivers, due.receiver_groups)
        return CorrectDrift(samples, self._baseline, due.weights, receivers)

    def finish_operation(self, kv_sums: Any) -> None:
        """Go on after `kv_operation` has run. `kv_sums` is the result of a `SumKV`."""
        if self.stage is Stage.MEASURE_DRIFT:
            self._baseline, self.stage = kv_sums, Stage.RECOMPUTE
        elif self.stage is Stage.CORRECT_DRIFT:
            self._baseline = None
            self._recompute_with(self._corrections[1:])
        elif scoring := self.scoring_pass:
            self._pending, self.stage = np.append(self._pending, scoring.rows), Stage.SCORE
        else:
            self._finish_selection()

    def finish_rows(self, count: int, scores: ArrayLike | None) -> None:
        """Go on after `count` of the `ready_rows` have run. `scores` belong to the last ones."""
        done, self._pending = self._pending[:count], self._pending[count:]
        if (scorer := self._selection.scorer) and scores is not None:
            values = np.asarray(scores)
            scorer.observe(done[-len(values) :], values)
        if len(self.ready_rows):
            return
        if self.stage is Stage.SCORE:
            self._finish_selection()
        else:
            self.stage = Stage.CORRECT_DRIFT if self._corrections else Stage.DONE

    def _finish_selection(self) -> None:
        self.repaired = self._selection.chosen()
        rest = np.arange(self.plan.targets[0], self._prompt_length)
        self._pending = np.append(self._pending, np.setdiff1d(rest, self.unrepaired, True))
        self._recompute_with(
            plan_corrections(self.plan, self.repaired, self._max_gap)
            if self._corrects_drift
            else []
        )

    def _recompute_with(self, corrections: list[DriftCorrection]) -> None:
        self._corrections = corrections
        self.stage = Stage.MEASURE_DRIFT if corrections else Stage.RECOMPUTE
