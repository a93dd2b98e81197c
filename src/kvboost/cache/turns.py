"""Marks on slots that say which cached text belongs to a conversation, and to how long a one.

A prompt is the next turn of a conversation if it begins with the whole of an earlier prompt.
"""

import numpy as np

from kvboost.arrays import Ints

MAX_TURN = 255


class TurnMarks:
    def __init__(self, num_slots: int) -> None:
        self._turn_ending_here = np.zeros(num_slots, np.uint8)  # 0 if no prompt ends here
        self._highest_turn = np.zeros(num_slots, np.uint8)  # of the prompts that had it

    def turn_after(self, prefix: Ints) -> int:
        """Return the turn, from 1, of a prompt that has these slots as its prefix."""
        return min(MAX_TURN, int(self._turn_ending_here[prefix].max(initial=0)) + 1)

    def typical_turns(self, slots: Ints) -> int:
        """Return how many turns the conversations that had these tokens ran for, as a median."""
        return int(np.median(self._highest_turn[slots]))

    def record(self, prompt: Ints, turn: int) -> None:
        self._turn_ending_here[prompt[-1]] = turn
        self._highest_turn[prompt] = np.maximum(self._highest_turn[prompt], turn)

    def clear(self, slots: Ints) -> None:
        self._turn_ending_here[slots] = self._highest_turn[slots] = 0
