"""The strategies. Each runs one cheap trial and scores the moved tokens by what it showed."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.reuse.plan import MovePlan


@dataclass(frozen=True)
class ScoringPass:
    """Rows to run for their evidence alone, seeing the positions `visible`."""

    rows: Ints
    visible: Ints
    scored_queries: Ints  # the last of `rows`, whose evidence is wanted
    early_exit: bool = False  # stop at an early layer and report deviation, instead of attention


class Scorer(Protocol):
    trial: ScoringPass
    scores: NDArray[np.float64]  # one for each of the plan's targets

    def observe(self, rows: Ints, evidence: Tensor) -> None:
        """Take in what some of the watched rows showed."""


class QuestionAttention:
    """What the question attends to over the unrepaired KV (as in ProphetKV, arXiv 2602.02579).

    Weights are squared, so that one head's close look counts for more than many glances. The trial
    sees only KV that exists by then: new text between spans is left out, not read twice.
    """

    def __init__(self, plan: MovePlan) -> None:
        visible = np.concatenate([np.arange(plan.targets[0]), plan.targets, plan.question])
        self.trial = ScoringPass(plan.question, visible, plan.question)
        self.scores = np.zeros(len(plan.targets))
        self._places = np.searchsorted(visible, plan.targets)

    def observe(self, rows: Ints, evidence: Tensor) -> None:  # [rows, kv heads, visible]
        for row in evidence.cpu().numpy():
            self.scores += row.sum(0)[self._places]  # row by row, however the steps cut them


class EarlyDeviation:
    """How far the second layer's values are from a full read's (CacheBlend, arXiv 2405.16444).

    All rows pass through the first layer, which makes the second layer's KV that of a full read.
    Only the chosen rows go further.
    """

    def __init__(self, plan: MovePlan) -> None:
        self._targets = plan.targets
        rows = np.arange(plan.targets[0], plan.targets[-1] + 1)
        self.trial = ScoringPass(rows, np.arange(rows[-1] + 1), rows, early_exit=True)
        self.scores = np.zeros(len(plan.targets))

    def observe(self, rows: Ints, evidence: Tensor) -> None:  # [rows]
        moved = np.isin(rows, self._targets)
        self.scores[np.searchsorted(self._targets, rows[moved])] = evidence.cpu().numpy()[moved]
