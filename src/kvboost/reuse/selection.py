"""Selects which moved tokens are recomputed in their new context."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints
from kvboost.options import Options, RecomputeStrategy
from kvboost.reuse.lookalikes import near_lookalikes
from kvboost.reuse.plan import MovePlan
from kvboost.reuse.scorers import EarlyDeviation, QuestionAttention, Scorer


@dataclass(frozen=True)
class Strategy:
    scorer: Callable[[MovePlan], Scorer] | None  # None repairs nothing
    max_seam_share: float = 0  # of the repair budget
    repairs_lookalikes: bool = False  # beyond the budget
    corrects_drift: bool = False


STRATEGIES = {
    RecomputeStrategy.AUTO: Strategy(
        QuestionAttention, max_seam_share=1 / 3, repairs_lookalikes=True, corrects_drift=True
    ),
    RecomputeStrategy.SELECTIVE: Strategy(EarlyDeviation, max_seam_share=1),
    RecomputeStrategy.CACHEBLEND: Strategy(EarlyDeviation),
    RecomputeStrategy.NONE: Strategy(None),
}


class Selection:
    """Spends the repair budget on the first tokens after each seam, then on the highest scores.

    Seams come first because a text's first token was an attention sink where it was prefilled,
    and must stop being one.
    """

    def __init__(
        self, plan: MovePlan, tokens: Ints, options: Options, token_text: Callable[[int], str]
    ) -> None:
        strategy = STRATEGIES[options.recompute_strategy]
        scorer, seam_share = strategy.scorer, strategy.max_seam_share
        self.plan, self.corrects_drift = plan, strategy.corrects_drift
        self.budget = round(options.recompute_ratio * len(plan.targets)) if scorer else 0
        seams = np.count_nonzero(plan.after_seam == 0)
        per_seam = min(options.recompute_overlap, int(self.budget * seam_share / seams))
        self._certain = (plan.after_seam < per_seam) | (self.budget == len(plan.targets))
        if strategy.repairs_lookalikes and self.budget:
            extra = near_lookalikes(plan, tokens, token_text) & ~self._certain
            self.budget = min(len(plan.targets), self.budget + int(np.count_nonzero(extra)))
            self._certain |= extra | (self.budget == len(plan.targets))
        has_choice = self.budget > np.count_nonzero(self._certain)
        self.scorer = scorer(plan) if scorer and has_choice else None

    def certain(self) -> Ints:
        """Return the positions that are repaired whatever the scores are."""
        return self.plan.targets[self._certain]

    def chosen(self) -> Ints:
        """Return all the positions to repair. The scorer must have seen its scoring pass."""
        if not self.scorer:
            return self.certain()
        scores = np.where(self._certain, np.inf, self.scorer.scores)
        return self.plan.targets[np.sort(np.argsort(-scores, kind="stable")[: self.budget])]
