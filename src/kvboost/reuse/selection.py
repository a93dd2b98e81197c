"""Selects which moved tokens are recomputed in their new context."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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

    A hybrid rebuilds its recurrent state from the recomputed tokens alone. That state holds mostly
    what came last, so the rest of the budget goes to the end of each span, with no scoring pass (as
    in Tail-Replay, arXiv 2608.30310).
    """

    def __init__(
        self,
        plan: MovePlan,
        tokens: Ints,
        options: Options,
        token_text: Callable[[int], str],
        is_hybrid: bool = False,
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
        if is_hybrid:
            self._certain[self._highest(_share_of_span(plan))] = True
        has_choice = self.budget > np.count_nonzero(self._certain)
        self.scorer = scorer(plan) if scorer and has_choice else None

    def certain(self) -> Ints:
        """Return the positions that are repaired whatever the scores are."""
        return self.plan.targets[self._certain]

    def chosen(self) -> Ints:
        """Return all the positions to repair. The scorer must have seen its scoring pass."""
        if not self.scorer:
            return self.certain()
        return self.plan.targets[self._highest(self.scorer.scores)]

    def _highest(self, scores: NDArray[np.float64]) -> Ints:
        """Return the indices of the targets to repair: the certain ones, then the best scored."""
        ranked = np.argsort(-np.where(self._certain, np.inf, scores), kind="stable")
        return np.sort(ranked[: self.budget])


def _share_of_span(plan: MovePlan) -> NDArray[np.float64]:
    """Return how far into its span each target is, up to 1 for a span's last token."""
    span = np.cumsum(plan.after_seam == 0) - 1
    shares: NDArray[np.float64] = (plan.after_seam + 1) / np.bincount(span)[span]
    return shares
