"""Cache-aware routing: picks the replica that holds most of a request's text, unless overloaded.

A text is summarized by its marks: a sample of the hashes of its sliding windows. Whether a window
is sampled depends only on its hash, so a passage has the same marks at any position.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from kvboost.arrays import MIXER, Ints, window_hashes

TOKENS_PER_MARK, WINDOW, BYTES_PER_TOKEN = 16, 12, 4
MIN_SHARED_MARKS = 4  # fewer may only mean that two requests have the same boilerplate
LOAD_HORIZON = 50  # requests per replica over which load is averaged
# A replica is overloaded above this multiple of the mean load, plus this many requests.
MAX_LOAD_RATIO, LOAD_SLACK = 1.15, 3

Name = TypeVar("Name", bound=Hashable)


def marks_of(text: Ints | bytes, seed: int = 0) -> list[int]:
    """Return the marks of token ids, or of raw bytes where no tokenizer is available.

    Texts hashed with different seeds share no marks.
    """
    scale = BYTES_PER_TOKEN if isinstance(text, bytes) else 1
    values = np.frombuffer(text, np.uint8) if isinstance(text, bytes) else text
    hashes = window_hashes(values, WINDOW * scale, seed) * MIXER
    picked = (hashes >> np.uint64(40)) % np.uint64(TOKENS_PER_MARK * scale) == 0
    return list(dict.fromkeys(hashes[picked].tolist()))


@dataclass
class _Replica:
    marks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # least recently sent first
    load: float = 0  # decaying count of the marks sent to it


class Affinity:
    """Ranks replicas by how much of a request's text was recently routed to each.

    It remembers only as many marks for a replica as that replica's cache could hold.
    """

    def __init__(self) -> None:
        self._replicas: dict[Any, _Replica] = {}

    def ranked(self, marks: Sequence[int], running: Mapping[Name, int]) -> list[Name]:
        """Return the replicas, best first.

        `running` maps every live replica to its number of in-flight requests.
        """
        loads = [replica.load for name, replica in self._replicas.items() if name in running]
        mean = sum(loads) / len(loads) if loads else 0
        self._replicas = replicas = {
            x: self._replicas.get(x) or _Replica(load=mean) for x in running
        }
        max_running = MAX_LOAD_RATIO * sum(running.values()) / max(1, len(running)) + LOAD_SLACK

        def order(name: Name) -> tuple[bool, int, int, float]:
            replica = replicas[name]
            overloaded = replica.load > MAX_LOAD_RATIO * mean + LOAD_SLACK * (1 + len(marks))
            shared = sum(map(replica.marks.__contains__, marks))
            shared *= shared >= MIN_SHARED_MARKS
            return overloaded or running[name] > max_running, -shared, running[name], replica.load

        return sorted(running, key=order)

    def sent(self, name: Hashable, marks: Sequence[int], cache_tokens: int) -> None:
        """Record that a request went to a replica whose cache holds `cache_tokens` tokens."""
        for tracked in self._replicas.values():
            tracked.load *= 1 - 1 / (LOAD_HORIZON * len(self._replicas))
        replica = self._replicas.setdefault(name, _Replica())
        replica.load += 1 + len(marks)
        for mark in marks:
            replica.marks[mark] = None
            replica.marks.move_to_end(mark)
        while len(replica.marks) > cache_tokens // TOKENS_PER_MARK:
            replica.marks.popitem(last=False)
