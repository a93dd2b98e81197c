"""Replays traffic over many replicas, under each way of routing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from kvboost.bench.simulate.replay import Replay
from kvboost.bench.simulate.traffic import Visit
from kvboost.options import GenerationMode, Options
from kvboost.routing import Affinity, marks_of

POLICIES = "round robin", "prefix hash", "text"
HASHED = 1024  # tokens of a prompt, under "prefix hash"


@dataclass(frozen=True)
class Routing:
    policy: str
    cache_tokens: int  # of each replica
    found_ratio: float
    used_ratio: float
    most_requests: float  # of any replica, over the mean
    most_tokens: float  # the same, of prompt tokens


def route(
    visits: Sequence[Visit],
    replicas: int,
    cache_tokens: int,
    options: Options,
    report: Callable[[str, float], None],
) -> list[Routing]:
    """One request runs at a time, and the replicas share no tier."""
    found, idle = [], dict.fromkeys(range(replicas), 0)
    for policy in POLICIES:
        replays = [Replay(cache_tokens, options, GenerationMode.CHUNK_KV_REUSE) for _ in idle]
        affinity, loads = Affinity(), np.zeros((replicas, 2))
        for number, visit in enumerate(visits):
            if number % max(500, len(visits) // 10) == 0:
                report(policy, number / len(visits))
            chosen = number % replicas
            if policy == "prefix hash":
                chosen = crc32(visit.tokens()[:HASHED].tobytes()) % replicas
            elif policy == "text":
                chosen = affinity.ranked(marks := marks_of(visit.tokens()), idle)[0]
                affinity.sent(chosen, marks, cache_tokens)
            replays[chosen].serve(visit)
            loads[chosen] += 1, len(visit)
        total = int(loads[:, 1].sum())
        ratios = sum(x.found for x in replays) / total, sum(x.used for x in replays) / total
        found.append(
            Routing(policy, cache_tokens, *ratios, *(loads.max(0) / loads.mean(0)).tolist())
        )
    return found
