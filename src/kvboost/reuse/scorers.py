"""Scorers, which rank moved tokens by how much they need repair. Each runs one cheap pass."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.reuse.plan import MovePlan
from kvboost.step import Segment


@dataclass(frozen=True)
class ScoringPass:
    """Positions that are run only for their scores, attending to the positions `visible`."""

    rows: Ints
    visible: Ints
    early_exit: bool = False  # report the change in the second layer's values, not attention

    def segments(self, slots: Ints, positions: Ints) -> list[tuple[Ints, Segment, bool]]:
        """Split a step's `positions` into parts, each with its segment and whether it exits early.

        Positions before `rows` are new tokens, which are prefilled as usual in the same step.
        """
        table, index = slots[self.visible], np.searchsorted(self.visible, positions)
        prefilled = int(np.searchsorted(positions, self.rows[0]))
        if not self.early_exit:
            return [(positions, Segment(table, index, len(positions) - prefilled), False)]
        parts = (slice(prefilled), False), (slice(prefilled, None), True)
        return [
            (positions[part], Segment(table, index[part]), exits_early)
            for part, exits_early in parts
            if len(positions[part])
        ]


class Scorer(Protocol):
    scoring_pass: ScoringPass
    scores: NDArray[np.float64]  # one for each of the plan's targets; the highest are repaired

    def observe(self, rows: Ints, values: NDArray[np.float32]) -> None:
        """Add what these rows of the scoring pass reported. A long pass comes in several parts."""


class QuestionAttention:
    """Scores a token by the question's attention to it (as in ProphetKV, arXiv 2602.02579).

    The question runs over the unrepaired KV. Attention weights are squared, so one head that
    attends strongly counts for more than many that attend weakly. New text between the moved spans
    has no KV yet, and is left out so that it is not prefilled twice.
    """

    def __init__(self, plan: MovePlan) -> None:
        visible = np.concatenate([np.arange(plan.targets[0]), plan.targets, plan.question])
        self.scoring_pass = ScoringPass(plan.question, visible)
        self.scores = np.zeros(len(plan.targets))
        self._target_columns = np.searchsorted(visible, plan.targets)

    def observe(self, rows: Ints, values: NDArray[np.float32]) -> None:  # [rows, kv heads, visible]
        for row in values:  # one at a time, so that the sum does not depend on the step size
            self.scores += row.sum(0)[self._target_columns]


class EarlyDeviation:
    """Scores a token by the error of its second layer's values (CacheBlend, arXiv 2405.16444).

    Every row passes through the first layer, which gives the second layer the KV of a full prefill.
    """

    def __init__(self, plan: MovePlan) -> None:
        self._targets = plan.targets
        rows = np.arange(plan.targets[0], plan.targets[-1] + 1)
        self.scoring_pass = ScoringPass(rows, np.arange(rows[-1] + 1), early_exit=True)
        self.scores = np.zeros(len(plan.targets))

    def observe(self, rows: Ints, values: NDArray[np.float32]) -> None:  # [rows]
        moved = np.isin(rows, self._targets)
        self.scores[np.searchsorted(self._targets, rows[moved])] = values[moved]
