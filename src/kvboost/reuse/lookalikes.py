"""Finds look-alike records that the model's attention cannot tell apart.

When "the code of A is 1" and "the code of B is 2" appear in a new order, a model that attends to
their old KV swaps the answers. Repairing some of the records does not fix that, but repairing all
of them does. The sign is a phrase that recurs across seams, and that the question attends to in
most of its places. Other repeated text, such as boilerplate or the syntax of code, gets little
attention and is left alone.
"""

from collections.abc import Callable, Iterator
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvboost.arrays import Ints, window_hashes
from kvboost.reuse.plan import MovePlan

PHRASE_TOKENS, MIN_PHRASE_WORDS = 3, 2  # separators alone, such as ".\n\n", mark no record
FIELD_TOKENS = 1  # after a phrase, where records differ. Attention to them counts for the phrase
MIN_OCCURRENCES = 3
REPAIR_RADIUS = 9  # tokens that are repaired on each side of a phrase
MAX_RANK_SHARE = 0.2  # a phrase's median rank must be in this top share of the moved tokens


def near_lookalikes(
    plan: MovePlan, tokens: Ints, scores: NDArray[np.float64], token_text: Callable[[int], str]
) -> NDArray[np.bool_]:
    """Return whether each of the plan's targets belongs to a look-alike record.

    `scores` has the question's attention to each target. A phrase marks records if the median rank
    of its moved occurrences is within the number of tokens that repairing them takes.
    """
    targets, text = plan.targets, tokens[: plan.question[0]]
    marked = np.zeros(len(tokens), np.bool_)
    if len(text) < PHRASE_TOKENS:
        return marked[targets]
    ranks = np.full(len(text) + FIELD_TOKENS, np.inf)
    ranks[targets[np.argsort(-scores, kind="stable")]] = np.arange(len(targets))
    phrase_ranks = sliding_window_view(ranks, PHRASE_TOKENS + FIELD_TOKENS).min(1)
    is_seam = np.zeros(len(tokens), np.bool_)
    is_seam[targets[plan.after_seam == 0]] = True
    is_seam[np.setdiff1d(targets + 1, targets, assume_unique=True)] = True
    segment, prefix_length = np.cumsum(is_seam), targets[0] - len(plan.leading)

    max_rank, record_tokens = MAX_RANK_SHARE * len(targets), PHRASE_TOKENS + 2 * REPAIR_RADIUS
    for starts in _recurring_phrases(text, phrase_ranks < max_rank):
        is_moved = np.isfinite(phrase_ranks[starts])
        # An occurrence in new text is computed in its context, so it cannot be confused.
        moved, cached = starts[is_moved], starts[is_moved | (starts < prefix_length)]
        phrase = text[starts[0] : starts[0] + PHRASE_TOKENS].tolist()
        if (
            len(cached) >= MIN_OCCURRENCES
            and segment[cached[0]] != segment[cached[-1]]
            and median(phrase_ranks[moved].tolist()) < min(max_rank, len(starts) * record_tokens)
            and sum(_is_word(token_text(token)) for token in phrase) >= MIN_PHRASE_WORDS
        ):
            for start in moved.tolist():
                marked[max(0, start - REPAIR_RADIUS) : start + PHRASE_TOKENS + REPAIR_RADIUS] = True
    return marked[targets]


def _recurring_phrases(text: Ints, is_attended: NDArray[np.bool_]) -> Iterator[Ints]:
    """Yield the ascending start positions of each phrase that recurs and is ever attended to."""
    hashes = window_hashes(text, PHRASE_TOKENS)
    order = np.argsort(hashes, kind="stable")
    _, firsts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    wanted = (counts >= MIN_OCCURRENCES) & np.logical_or.reduceat(is_attended[order], firsts)
    for first, count in zip(firsts[wanted].tolist(), counts[wanted].tolist(), strict=True):
        yield order[first : first + count]


def _is_word(text: str) -> bool:
    """Return whether a token's text has a letter, or part of a character that may be one."""
    return any(char.isalpha() or char == "\N{REPLACEMENT CHARACTER}" for char in text)
