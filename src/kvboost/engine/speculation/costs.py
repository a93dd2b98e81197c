"""How many guessed tokens a step should carry. Both their worth and their cost are measured."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

WIDE = 5  # rows beyond one for each sequence, for a pass to show what a row costs
MEMORY = 0.8, 0.97  # of the means of times, and of odds
MARGIN = 1.15  # by which a guess must seem to pay, since the costs are noisy


class PassCost:
    """A line through the mean narrow pass and the mean wide one."""

    def __init__(self) -> None:
        self._means: dict[bool, tuple[float, float]] = {}

    def add(self, rows: int, seconds: float, sequences: int) -> None:
        wide = rows >= sequences + WIDE
        mean_rows, mean_seconds = self._means.get(wide, (rows, seconds))
        if rows <= mean_rows:  # a stall says nothing of the next pass
            seconds = min(seconds, 2 * mean_seconds)
        self._means[wide] = (
            rows + MEMORY[0] * (mean_rows - rows),
            seconds + MEMORY[0] * (mean_seconds - seconds),
        )

    def line(self) -> tuple[float, float] | None:
        """The seconds of a pass with no rows, and of each row. None until one has been narrow."""
        if not (narrow := self._means.get(False)):
            return None
        rows, seconds = self._means.get(True, (0, 0))
        if rows < narrow[0] + 2:  # too alike to tell
            rows, seconds = narrow[0] + WIDE, 2 * narrow[1]
        row = max((seconds - narrow[1]) / (rows - narrow[0]), narrow[1] / 500)
        return max(0, narrow[1] - row * narrow[0]), row


class Odds:
    """How often guesses of each kind were right, of late."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = defaultdict(lambda: (0, 0))

    def of(self, kind: Hashable, prior: float) -> float:
        right, all_ = self._counts[kind]
        return (right + 3 * prior) / (all_ + 3)

    def add(self, kind: Hashable, right: bool) -> None:
        old = self._counts[kind]
        self._counts[kind] = MEMORY[1] * old[0] + right, MEMORY[1] * old[1] + 1


@dataclass
class Outlook:
    """What a step is expected to give and to take, with the guesses so far."""

    tokens: float
    seconds: float
    row: float  # seconds

    def pays(self, chance: float, more: float = 0) -> bool:
        """Whether a row raises the tokens per second, if it first takes `more` seconds to guess."""
        return chance * self.seconds > MARGIN * self.tokens * (self.row + more)

    def add(self, chance: float) -> None:
        self.tokens += chance
        self.seconds += self.row
