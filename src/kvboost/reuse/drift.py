"""Drift correction, which shifts unrepaired KV by the change that repair made nearby.

In a new context, the tokens of one span drift in much the same way. The repaired tokens measure
that drift for each layer and head, and their mean is added to the other tokens. Keys are compared
with their RoPE rotation undone.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.reuse.plan import MovePlan

SKIPPED_AFTER_SEAM = 4  # a span's first tokens drift far more than the rest, so are not sampled
PRIOR_SAMPLES = 2  # pseudo-samples of zero drift, which keep a mean of few from overshooting
MAX_GROUP_TOKENS = 256  # a longer span drifts differently along its length
MAX_GAP_TOKENS = 64  # a longer run of new tokens justifies a step to correct the text before it


@dataclass(frozen=True)
class DriftCorrection:
    """One correction, in which each receiver gains the mean drift of its group's samples.

    Samples are repaired tokens and receivers are unrepaired ones. Both are given as positions.
    """

    samples: Ints
    sample_groups: Ints
    weights: NDArray[np.float32]  # for each group, the factor from summed to mean drift
    receivers: Ints
    receiver_groups: Ints
    end: int  # the correction runs after all rows before this position, and before any later row


def plan_corrections(plan: MovePlan, repaired: Ints, max_gap: int) -> list[DriftCorrection]:
    """Return the corrections for the positions `repaired`, in the order in which they must run."""
    targets, corrections = plan.targets, []
    is_repaired = np.isin(targets, repaired)
    is_sample = is_repaired & (plan.after_seam >= SKIPPED_AFTER_SEAM)
    breaks = np.flatnonzero(np.diff(targets) > max_gap) + 1
    for part in np.split(np.arange(len(targets)), breaks):
        groups = np.cumsum(plan.after_seam[part] % MAX_GROUP_TOKENS == 0) - 1
        samples, positions = is_sample[part], targets[part]
        counts = np.bincount(groups[samples], minlength=groups[-1] + 1)
        receivers = ~is_repaired[part] & (counts[groups] > 0)
        if receivers.any():
            corrections.append(
                DriftCorrection(
                    samples=positions[samples],
                    sample_groups=groups[samples],
                    weights=(1 / (counts + PRIOR_SAMPLES)).astype(np.float32),
                    receivers=positions[receivers],
                    receiver_groups=groups[receivers],
                    end=positions[-1] + 1,
                )
            )
    return corrections
