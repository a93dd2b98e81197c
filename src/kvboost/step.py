"""The plain values that pass between the scheduler, the runner and the sampler in one step."""

from dataclasses import dataclass

from kvboost.arrays import Ints


@dataclass(frozen=True)
class Segment:
    """Where one sequence's rows write and read KV.

    `table` is the sequence's slot table. Row `i` writes its KV to the slot `table[index[i]]`, and
    attends to the table up to and including that entry.
    """

    table: Ints
    index: Ints
    scored_queries: int = 0  # how many of the last rows report their attention scores

    def __post_init__(self) -> None:
        index = self.index
        if not len(index) or index[0] < 0 or index[-1] >= len(self.table):
            raise ValueError(f"rows {index} do not lie in a table of {len(self.table)} slots")
        if (index[1:] <= index[:-1]).any():
            raise ValueError(f"rows {index} do not ascend")
        if not 0 <= self.scored_queries <= len(index):
            raise ValueError(f"cannot score {self.scored_queries} of {len(index)} rows")

    @property
    def visible(self) -> Ints:
        """The part of the table that the rows attend to."""
        return self.table[: self.index[-1] + 1]
