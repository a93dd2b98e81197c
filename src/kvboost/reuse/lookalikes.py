"""Finds look-alike records that the question asks about.

When "the code of A is 1" and "the code of B is 2" appear in a new order, a model that attends to
their old KV swaps the answers. Repairing more of the tokens that the question attends to does not
fix that, but recomputing all such records does.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.reuse.plan import MAX_QUESTION_ROWS, MovePlan

MIN_OCCURRENCES = 3  # of the same phrase, separated by seams or line breaks
REPAIR_RADIUS = 8  # tokens that are repaired on each side of the word


def near_lookalikes(
    plan: MovePlan, tokens: Ints, token_text: Callable[[int], str]
) -> NDArray[np.bool_]:
    """Return whether each of the plan's targets is near a question word that marks such records.

    A word marks records if most of its occurrences are in three-token phrases that recur across
    seams. Common words have too many other occurrences. The question may also come before the moved
    text.
    """
    end, targets = int(plan.question[0]), plan.targets
    boundaries = np.zeros(len(tokens), np.int64)
    boundaries[targets[plan.after_seam == 0]] = boundaries[np.setdiff1d(targets + 1, targets)] = 1
    segment, text = np.cumsum(boundaries).tolist(), tokens[:end].tolist()

    def recurs(occurrences: list[int]) -> bool:
        if (
            len(occurrences) < MIN_OCCURRENCES
            or segment[occurrences[0]] == segment[occurrences[-1]]
        ):
            return False
        separated = (
            segment[a] != segment[b] or any("\n" in token_text(token) for token in text[a:b])
            for a, b in pairwise(occurrences)
        )
        return 1 + sum(separated) >= MIN_OCCURRENCES

    marked = np.zeros(len(tokens), np.bool_)
    question_tokens = tokens[np.append(plan.leading[-MAX_QUESTION_ROWS:], plan.question)]
    for word in (token for token in set(question_tokens.tolist()) if _is_word(token_text(token))):
        occurrences = np.flatnonzero(tokens[:end] == word).tolist()
        phrases: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for position in occurrences:
            for start in range(max(0, position - 2), min(position + 1, end - 2)):
                phrases[tuple(text[start : start + 3])].append(position)
        in_phrases = {
            position
            for positions in phrases.values()
            if recurs(positions)
            for position in positions
        }
        if 2 * len(in_phrases) > len(occurrences):
            for position in in_phrases:
                marked[max(0, position - REPAIR_RADIUS) : position + REPAIR_RADIUS + 1] = True
    return marked[targets]


def _is_word(text: str) -> bool:
    """Return whether a token's text has a letter, or part of a character that may be one."""
    return any(char.isalpha() or char == "\N{REPLACEMENT CHARACTER}" for char in text)
