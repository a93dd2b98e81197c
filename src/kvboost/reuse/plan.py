"""Whether moving pays, and what is moved."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import ChunkRange, Match

FEWEST_QUESTION_ROWS, MOST_QUESTION_ROWS = 16, 64

# Approximation has to buy something: this many rows, and this share of those left to read.
LEAST_ROWS_SAVED, LEAST_SHARE_SAVED = 32, 0.2


@dataclass(frozen=True)
class MovePlan:
    """KV goes from the slots `sources`, read at `origins`, to the positions `targets`."""

    targets: Ints
    sources: Ints
    origins: Ints
    after_seam: Ints  # how far into its span each target lies
    question: Ints  # the prompt's last rows, which are always computed
    leading: Ints  # new rows before the first target
    found: Ints  # the targets, and the rows of the question that could have been
    pieces: list[ChunkRange]  # that hold the sources


def plan_moves(matches: Sequence[Match], start: int, length: int) -> MovePlan | None:
    """For a prompt of `length` tokens with KV up to `start`. None means: read the rest."""
    if not matches:
        return None
    found = np.concatenate([np.arange(match.start, match.end) for match in matches])
    depth = np.concatenate([np.arange(len(match.slots)) for match in matches])
    origins = np.repeat([m.origin for m in matches], [len(m.slots) for m in matches]) + depth
    sources = np.concatenate([match.slots for match in matches])

    count = int(np.searchsorted(found, length - FEWEST_QUESTION_ROWS))
    if not count:
        return None
    question = np.arange(max(found[count - 1] + 1, length - MOST_QUESTION_ROWS), length)
    if not _pays(count - len(question), length - start):  # the question is read twice
        return None
    return MovePlan(
        targets=found[:count],
        sources=sources[:count],
        origins=origins[:count],
        after_seam=depth[:count],
        question=question,
        leading=np.arange(start, found[0]),
        found=found,
        pieces=[piece for match in matches for piece in match.pieces],
    )


def worth_continuing(exact: int, continued: int, length: int) -> bool:
    """Whether to use approximate KV that stands in place from `exact` up to `continued`."""
    return _pays(continued - exact, length - exact)


def _pays(saved: int, left: int) -> bool:
    return saved >= max(LEAST_ROWS_SAVED, LEAST_SHARE_SAVED * left)
