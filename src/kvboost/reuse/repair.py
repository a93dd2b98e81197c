"""Which moved tokens are recomputed in their new context."""

import numpy as np
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.options import Options, RecomputeStrategy
from kvboost.reuse.plan import Plan

SEAMS_SHARE = 1 / 3  # of the repair budget, at most


class Repair:
    """Spends the budget on the first tokens after each seam, then on what the question reads.

    A text's first token acts as an attention sink where it was read, and must stop being one.
    What else matters depends on the question, so its rows run once over the unrepaired KV. That
    trial sees only KV that exists by then: new text between spans is left out, not read twice.
    """

    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan = plan
        targets = plan.targets
        repairs = options.recompute_strategy is not RecomputeStrategy.NONE
        self._budget = round(options.recompute_ratio * len(targets)) if repairs else 0
        seams = np.count_nonzero(plan.after_seam == 0)
        per_seam = min(options.recompute_overlap, int(self._budget * SEAMS_SHARE / seams))
        self._scores = np.where(plan.after_seam < per_seam, np.inf, 0.0)

        self.needs_trial = 0 < self._budget < len(targets)
        self.visible = np.concatenate([np.arange(targets[0]), targets, plan.question])

    def observe(self, mass: Tensor) -> None:  # [question rows, kv heads, visible]
        """Add where some of the question's rows attended, summed over the layers."""
        first = self.plan.targets[0]
        for row in mass[:, :, first : first + len(self._scores)].cpu().numpy():
            self._scores += row.sum(0)  # row by row, so that the cut into steps changes nothing

    def chosen(self) -> Ints:
        best = np.argsort(-self._scores, kind="stable")[: self._budget]
        return self.plan.targets[np.sort(best)]
