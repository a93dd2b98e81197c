"""Finds look-alike records that the question asks about.

When "the code of A is 1" and "the code of B is 2" come in a new order, a model that reads their old
KV swaps the answers. Repairing more of what the question attends to does not cure that; reading all
such records again does.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.reuse.plan import MAX_QUESTION_ROWS, MovePlan

LEAST_PLACES = 3  # in which the same phrase stands, with a seam or a line break between them
REACH = 8  # tokens on each side of the word


def in_records(plan: MovePlan, tokens: Ints, token_text: Callable[[int], str]) -> NDArray[np.bool_]:
    """For each target, whether it is near a word of the question that marks such records.

    A word does so if most of its uses are in phrases, of three tokens, that recur across seams.
    Common words have too many other uses. The question may also stand before the moved text.
    """
    end, targets = int(plan.question[0]), plan.targets
    edges = np.zeros(len(tokens), np.int64)
    edges[targets[plan.after_seam == 0]] = edges[np.setdiff1d(targets + 1, targets)] = 1
    place, text = np.cumsum(edges).tolist(), tokens[:end].tolist()

    def recurs(uses: list[int]) -> bool:
        if len(uses) < LEAST_PLACES or place[uses[0]] == place[uses[-1]]:
            return False
        apart = (
            place[a] != place[b] or any("\n" in token_text(token) for token in text[a:b])
            for a, b in pairwise(uses)
        )
        return 1 + sum(apart) >= LEAST_PLACES

    marked = np.zeros(len(tokens), np.bool_)
    asked = tokens[np.append(plan.leading[-MAX_QUESTION_ROWS:], plan.question)]
    for word in (token for token in set(asked.tolist()) if _is_word(token_text(token))):
        uses = np.flatnonzero(tokens[:end] == word).tolist()
        phrases: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for use in uses:
            for start in range(max(0, use - 2), min(use + 1, end - 2)):
                phrases[tuple(text[start : start + 3])].append(use)
        records = {use for own in phrases.values() if recurs(own) for use in own}
        if 2 * len(records) > len(uses):
            for use in records:
                marked[max(0, use - REACH) : use + REACH + 1] = True
    return marked[targets]


def _is_word(text: str) -> bool:
    """Whether it has a letter, or part of a character that may be one."""
    return any(each.isalpha() or each == "\N{REPLACEMENT CHARACTER}" for each in text)
