"""Selects which moved tokens are recomputed in their new context."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.options import Options, RecomputeStrategy
from kvboost.reuse.lookalikes import near_lookalikes
from kvboost.reuse.plan import MovePlan
from kvboost.reuse.scorers import EarlyDeviation, QuestionAttention, Scorer

MAX_LEAD_TOKENS = 8  # such as BOS, which may precede a span that was cached alone
MIN_NEW_CONTEXT = 64  # tokens; a span that moved less, such as behind a timestamp, changes little


@dataclass(frozen=True)
class Strategy:
    scorer: Callable[[MovePlan], Scorer] | None  # None repairs nothing
    max_seam_share: float = 0  # of the repair budget
    is_adaptive: bool = False  # it repairs more of look-alike records, and of text cached alone
    corrects_drift: bool = False


STRATEGIES = {
    RecomputeStrategy.AUTO: Strategy(
        QuestionAttention, max_seam_share=1 / 3, is_adaptive=True, corrects_drift=True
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
        weight = len(plan.targets)
        if strategy.is_adaptive and not options.calibration:  # which corrects the same loss
            weight += _count_cached_alone(plan)
        self.budget = min(len(plan.targets), round(options.recompute_ratio * weight * bool(scorer)))
        seams = np.count_nonzero(plan.after_seam == 0)
        per_seam = min(options.recompute_overlap, int(self.budget * seam_share / seams))
        self._certain = (plan.after_seam < per_seam) | (self.budget == len(plan.targets))
        if is_hybrid:
            self._certain[self._highest(_share_of_span(plan))] = True
        has_choice = self.budget > np.count_nonzero(self._certain)
        self.scorer = scorer(plan) if scorer and has_choice else None
        self._near_lookalikes = (
            partial(near_lookalikes, plan, tokens, token_text=token_text)
            if strategy.is_adaptive
            else None
        )

    def certain(self) -> Ints:
        """Return the positions that are repaired whatever the scores are."""
        return self.plan.targets[self._certain]

    def chosen(self) -> Ints:
        """Return all the positions to repair. The scorer must have seen its scoring pass."""
        if not self.scorer:
            return self.certain()
        scores = self.scorer.scores
        is_chosen = np.zeros(len(scores), np.bool_)
        is_chosen[self._highest(scores)] = True
        if self._near_lookalikes:
            is_chosen |= self._near_lookalikes(scores)
        return self.plan.targets[is_chosen]

    def _highest(self, scores: NDArray[np.float64]) -> Ints:
        """Return the indices of the targets to repair: the certain ones, then the best scored."""
        ranked = np.argsort(-np.where(self._certain, np.inf, scores), kind="stable")
        return np.sort(ranked[: self.budget])


def _count_cached_alone(plan: MovePlan) -> int:
    """Count the targets whose span was cached with nothing before it, and now follows much text.

    Such text loses about twice as much as text that was cached after any other.
    """
    was_first = plan.old_positions - plan.after_seam < MAX_LEAD_TOKENS
    return int(np.count_nonzero(was_first & (plan.targets - plan.old_positions >= MIN_NEW_CONTEXT)))


def _share_of_span(plan: MovePlan) -> NDArray[np.float64]:
    """Return how far into its span each target is, up to 1 for a span's last token."""
    span = np.cumsum(plan.after_seam == 0) - 1
    shares: NDArray[np.float64] = (plan.after_seam + 1) / np.bincount(span)[span]
    return shares
