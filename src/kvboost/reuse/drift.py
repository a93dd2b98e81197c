"""Corrects the KV that was not repaired by what the repair changed nearby.

In a new context, the tokens of one span drift largely alike. The repaired ones measure that drift,
per layer and head, and their mean is added to the others. Keys are compared unrotated.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.reuse.plan import MovePlan

UNTYPICAL = 4  # a span's first tokens, which drift far more than the rest
DOUBT = 2  # imagined samples with no drift, which keep a mean of few from overshooting
LONGEST_GROUP = 256  # a longer span drifts differently along its length
LONG_GAP = 64  # new rows that are worth a step, to have the text before them corrected


@dataclass(frozen=True)
class DriftCorrection:
    """Each receiver gains the weighted drift of its group's samples. Both are positions."""

    samples: Ints
    sample_groups: Ints
    weights: NDArray[np.float32]  # of each group
    receivers: Ints
    receiver_groups: Ints
    end: int  # it is made once the rows before this position are computed, and before any other


def plan_corrections(plan: MovePlan, repaired: Ints) -> list[DriftCorrection]:
    """In the order that they fall due."""
    targets, made = plan.targets, []
    is_repaired = np.isin(targets, repaired)
    is_sample = is_repaired & (plan.after_seam >= UNTYPICAL)
    breaks = np.flatnonzero(np.diff(targets) > LONG_GAP) + 1
    for part in np.split(np.arange(len(targets)), breaks):
        groups = np.cumsum(plan.after_seam[part] % LONGEST_GROUP == 0) - 1
        samples, positions = is_sample[part], targets[part]
        counts = np.bincount(groups[samples], minlength=groups[-1] + 1)
        receivers = ~is_repaired[part] & (counts[groups] > 0)
        if receivers.any():
            made.append(
                DriftCorrection(
                    samples=positions[samples],
                    sample_groups=groups[samples],
                    weights=(1 / (counts + DOUBT)).astype(np.float32),
                    receivers=positions[receivers],
                    receiver_groups=groups[receivers],
                    end=positions[-1] + 1,
                )
            )
    return made
