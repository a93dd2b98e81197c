"""Which replica should get a request: the one that holds most of its text, unless it is loaded.

A text is known by its marks: hashes of those of its windows that their own hash picks. So the same
passage has the same marks wherever it stands.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from kvboost.arrays import MIXER, Ints, window_hashes

TOKENS_PER_MARK, WINDOW, BYTES_PER_TOKEN = 16, 12, 4
FEWEST = 4  # marks in common that say more than that two requests are written alike
HORIZON = 50  # requests for each replica, over which load is weighed
EXCESS, SLACK = 1.15, 3  # a replica may have so much of the mean load, and so many requests more

Name = TypeVar("Name", bound=Hashable)


def marks_of(text: Ints | bytes, seed: int = 0) -> list[int]:
    """Of tokens, or of bytes where there is no tokenizer. Texts of different seeds share none."""
    scale = BYTES_PER_TOKEN if isinstance(text, bytes) else 1
    values = np.frombuffer(text, np.uint8) if isinstance(text, bytes) else text
    hashes = window_hashes(values, WINDOW * scale, seed) * MIXER
    picked = (hashes >> np.uint64(40)) % np.uint64(TOKENS_PER_MARK * scale) == 0
    return list(dict.fromkeys(hashes[picked].tolist()))


@dataclass
class _Replica:
    marks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the oldest first
    load: float = 0  # marks sent of late


class Affinity:
    """It remembers what it sent where, as far as each replica's cache could hold that."""

    def __init__(self) -> None:
        self._replicas: dict[Any, _Replica] = {}

    def ranked(self, marks: Sequence[int], running: Mapping[Name, int]) -> list[Name]:
        """The best first. `running` has every live replica, and its requests under way."""
        known = [each.load for name, each in self._replicas.items() if name in running]
        mean = sum(known) / len(known) if known else 0
        self._replicas = own = {x: self._replicas.get(x) or _Replica(load=mean) for x in running}
        most_running = EXCESS * sum(running.values()) / max(1, len(running)) + SLACK

        def order(name: Name) -> tuple[bool, int, int, float]:
            replica = own[name]
            loaded = replica.load > EXCESS * mean + SLACK * (1 + len(marks))
            found = sum(map(replica.marks.__contains__, marks))
            found *= found >= FEWEST
            return loaded or running[name] > most_running, -found, running[name], replica.load

        return sorted(running, key=order)

    def sent(self, name: Hashable, marks: Sequence[int], cache_tokens: int) -> None:
        for each in self._replicas.values():
            each.load *= 1 - 1 / (HORIZON * len(self._replicas))
        replica = self._replicas.setdefault(name, _Replica())
        replica.load += 1 + len(marks)
        for mark in marks:
            replica.marks[mark] = None
            replica.marks.move_to_end(mark)
        while len(replica.marks) > cache_tokens // TOKENS_PER_MARK:
            replica.marks.popitem(last=False)
