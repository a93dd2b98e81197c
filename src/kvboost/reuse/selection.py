"""Selects which moved tokens are recomputed in their new context."""

from collections.abc import Callable

import numpy as np

from kvboost.arrays import Ints
from kvboost.options import Options, RecomputeStrategy
from kvboost.reuse.plan import MovePlan
from kvboost.reuse.records import in_records
from kvboost.reuse.scorers import EarlyDeviation, QuestionAttention, Scorer

# Each strategy is a scorer, and the largest share of the budget that goes to seams instead.
STRATEGIES: dict[RecomputeStrategy, tuple[Callable[[MovePlan], Scorer], float]] = {
    RecomputeStrategy.AUTO: (QuestionAttention, 1 / 3),
    RecomputeStrategy.SELECTIVE: (EarlyDeviation, 1),
    RecomputeStrategy.CACHEBLEND: (EarlyDeviation, 0),
}


class Selection:
    """Spends the repair budget on the first tokens after each seam, then on the highest scores.

    Seams come first because a text's first token was an attention sink where it was prefilled,
    and must stop being one. Only `auto` also repairs look-alike records, beyond the budget, and
    corrects the drift of the rest.
    """

    def __init__(
        self, plan: MovePlan, tokens: Ints, options: Options, token_text: Callable[[int], str]
    ) -> None:
        scorer, seam_share = STRATEGIES.get(options.recompute_strategy, (None, 0))
        is_auto = options.recompute_strategy is RecomputeStrategy.AUTO
        self.plan, self.corrects_drift = plan, is_auto
        self.budget = round(options.recompute_ratio * len(plan.targets)) if scorer else 0
        seams = np.count_nonzero(plan.after_seam == 0)
        per_seam = min(options.recompute_overlap, int(self.budget * seam_share / seams))
        self._certain = (plan.after_seam < per_seam) | (self.budget == len(plan.targets))
        if is_auto and self.budget:
            extra = in_records(plan, tokens, token_text) & ~self._certain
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
