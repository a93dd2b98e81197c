"""Marks on slots that say which cached text belongs to a conversation, and of how many turns.

A prompt is the next turn of a conversation if it begins with the whole of an earlier prompt.
"""

import numpy as np

from kvboost.arrays import Ints

MAX_TURN = 255


class TurnMarks:
    def __init__(self, num_slots: int) -> None:
        self._turn_ending_here = np.zeros(num_slots, np.uint8)  # 0 if no prompt ends here
        self._highest_turn = np.zeros(num_slots, np.uint8)  # of the prompts that had it
        # Marks on shared text would let one tenant's conversations sway another's requests.
        self._is_shared = np.zeros(num_slots, np.bool_)

    def turn_after(self, prefix: Ints) -> int:
        """Return the turn, from 1, of a prompt that has these slots as its prefix."""
        return min(MAX_TURN, int(self._turn_ending_here[prefix].max(initial=0)) + 1)

    def typical_turns(self, slots: Ints) -> int:
        """Return how many turns the conversations that had these tokens ran for, as a median."""
        return int(np.median(self._highest_turn[slots]))

    def record(self, prompt: Ints, turn: int) -> None:
        self._turn_ending_here[prompt[-1]] = turn * (not self._is_shared[prompt[-1]])
        prompt = prompt[~self._is_shared[prompt]]
        self._highest_turn[prompt] = np.maximum(self._highest_turn[prompt], turn)

    def exclude(self, shared: Ints) -> None:
        self._is_shared[shared] = True

    def clear(self, slots: Ints) -> None:
        self._is_shared[slots] = False
        self._turn_ending_here[slots] = self._highest_turn[slots] = 0
