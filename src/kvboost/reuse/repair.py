"""Which moved tokens are recomputed in their new context."""

from collections.abc import Callable

import numpy as np

from kvboost.arrays import Ints
from kvboost.options import Options, RecomputeStrategy
from kvboost.reuse.drift import Correction, corrections
from kvboost.reuse.plan import MovePlan
from kvboost.reuse.records import in_records
from kvboost.reuse.scorers import EarlyDeviation, QuestionAttention, Scorer

# A strategy is a scorer, and the most of the budget that seams may take before it is asked.
STRATEGIES: dict[RecomputeStrategy, tuple[Callable[[MovePlan], Scorer], float]] = {
    RecomputeStrategy.AUTO: (QuestionAttention, 1 / 3),
    RecomputeStrategy.SELECTIVE: (EarlyDeviation, 1),
    RecomputeStrategy.CACHEBLEND: (EarlyDeviation, 0),
}


class Repair:
    """Spends the budget on the first tokens after each seam, and then on the best scored.

    A text's first token acts as an attention sink where it was read, and must stop being one.
    `auto` alone also repairs look-alike records, beyond its budget, and corrects what is left.
    """

    def __init__(
        self,
        plan: MovePlan,
        tokens: Ints,
        options: Options,
        spelling: Callable[[int], str],
        corrects: bool = True,
    ) -> None:
        self.plan, self._corrects = plan, corrects
        scorer, seams_share = STRATEGIES.get(options.recompute_strategy, (None, 0))
        self.budget = round(options.recompute_ratio * len(plan.targets)) if scorer else 0
        self._is_auto = options.recompute_strategy is RecomputeStrategy.AUTO
        seams = np.count_nonzero(plan.after_seam == 0)
        per_seam = min(options.recompute_overlap, int(self.budget * seams_share / seams))
        self._certain = (plan.after_seam < per_seam) | (self.budget == len(plan.targets))
        if self._is_auto and self.budget:
            extra = in_records(plan, tokens, spelling) & ~self._certain
            self.budget = min(len(plan.targets), self.budget + int(np.count_nonzero(extra)))
            self._certain |= extra | (self.budget == len(plan.targets))
        has_choice = self.budget > np.count_nonzero(self._certain)
        self.scorer = scorer(plan) if scorer and has_choice else None

    def corrections(self) -> list[Correction]:
        return corrections(self.plan, self.chosen()) if self._is_auto and self._corrects else []

    def certain(self) -> Ints:
        """The positions that are repaired whatever the scorer says."""
        return self.plan.targets[self._certain]

    def chosen(self) -> Ints:
        """All the positions to repair, once the scorer has seen its trial."""
        if not self.scorer:
            return self.certain()
        scores = np.where(self._certain, np.inf, self.scorer.scores)
        return self.plan.targets[np.sort(np.argsort(-scores, kind="stable")[: self.budget])]
