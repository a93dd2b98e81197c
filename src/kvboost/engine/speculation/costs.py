"""The running estimates that decide how many draft tokens a step should verify."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

WIDE = 5  # rows beyond one for each sequence, for a pass to show what a row costs
TIME_DECAY, ACCEPTANCE_DECAY = 0.8, 0.97  # of the moving averages
PRIOR_WEIGHT = 3  # in observations
MARGIN = 1.15  # by which a draft token must seem to pay, since timings are noisy


class StepCost:
    """Models a forward pass's time as a line through the mean narrow pass and the mean wide one."""

    def __init__(self) -> None:
        self._means: dict[bool, tuple[float, float]] = {}

    def add(self, rows: int, seconds: float, sequences: int) -> None:
        wide = rows >= sequences + WIDE
        mean_rows, mean_seconds = self._means.get(wide, (rows, seconds))
        if rows <= mean_rows:  # one stall says nothing about the next pass
            seconds = min(seconds, 2 * mean_seconds)
        self._means[wide] = (
            rows + TIME_DECAY * (mean_rows - rows),
            seconds + TIME_DECAY * (mean_seconds - seconds),
        )

    def line(self) -> tuple[float, float] | None:
        """Return a pass's fixed seconds and its seconds per row, or None before a narrow pass."""
        if not (narrow := self._means.get(False)):
            return None
        rows, seconds = self._means.get(True, (0, 0))
        if rows < narrow[0] + 2:  # the two are too close to give a slope
            rows, seconds = narrow[0] + WIDE, 2 * narrow[1]
        per_row = max((seconds - narrow[1]) / (rows - narrow[0]), narrow[1] / 500)
        return max(0, narrow[1] - per_row * narrow[0]), per_row


class AcceptanceRates:
    """The recent acceptance rate of draft tokens, for each kind of proposal."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = defaultdict(lambda: (0, 0))

    def of(self, kind: Hashable, prior: float) -> float:
        accepted, proposed = self._counts[kind]
        return (accepted + PRIOR_WEIGHT * prior) / (proposed + PRIOR_WEIGHT)

    def add(self, kind: Hashable, was_accepted: bool) -> None:
        accepted, proposed = (ACCEPTANCE_DECAY * count for count in self._counts[kind])
        self._counts[kind] = accepted + was_accepted, proposed + 1


@dataclass
class StepEstimate:
    """The tokens that a step is expected to give and the time to take, with its drafts so far."""

    tokens: float
    seconds: float
    seconds_per_row: float

    def pays(self, chance: float, drafting_seconds: float = 0) -> bool:
        """Return whether a draft token accepted with this chance raises the tokens per second."""
        cost = self.seconds_per_row + drafting_seconds
        return chance * self.seconds > MARGIN * self.tokens * cost

    def add(self, chance: float) -> None:
        self.tokens += chance
        self.seconds += self.seconds_per_row
