"""Reuse at any position: what is moved, which of it is repaired, and how the rest is corrected."""

from kvboost.reuse.plan import MAX_QUESTION_ROWS, MIN_SHARE_SAVED, MovePlan, find_prefix, plan_moves
from kvboost.reuse.repair import Repair, Stage
from kvboost.reuse.selection import Selection
from kvboost.reuse.spans import prompt_spans

__all__ = [
    "MAX_QUESTION_ROWS",
    "MIN_SHARE_SAVED",
    "MovePlan",
    "Repair",
    "Selection",
    "Stage",
    "find_prefix",
    "plan_moves",
    "prompt_spans",
]
