"""Replays traffic over several replicas, under each routing policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from kvboost.bench.simulate.replay import Replay
from kvboost.bench.simulate.traffic import TracedRequest
from kvboost.options import GenerationMode, Options
from kvboost.routing import Affinity, marks_of

POLICIES = "round robin", "prefix hash", "text"
HASHED_TOKENS = 1024  # leading tokens of a prompt that "prefix hash" routes by


@dataclass(frozen=True)
class Routing:
    """The hit rates and load balance of one routing policy."""

    policy: str
    cache_tokens: int  # of each replica
    found_ratio: float
    used_ratio: float
    most_requests: float  # the busiest replica's requests, relative to the mean
    most_tokens: float  # the same ratio for prompt tokens


def route(
    trace: Sequence[TracedRequest],
    replicas: int,
    cache_tokens: int,
    options: Options,
    report: Callable[[str, float], None],
) -> list[Routing]:
    """Replay the requests under each routing policy.

    One request runs at a time, and the replicas share no tier.
    """
    outcomes, idle = [], dict.fromkeys(range(replicas), 0)
    for policy in POLICIES:
        replays = [Replay(cache_tokens, options, GenerationMode.CHUNK_KV_REUSE) for _ in idle]
        affinity, loads = Affinity(), np.zeros((replicas, 2))
        for number, traced in enumerate(trace):
            if number % max(500, len(trace) // 10) == 0:
                report(policy, number / len(trace))
            chosen = number % replicas
            if policy == "prefix hash":
                chosen = crc32(traced.tokens()[:HASHED_TOKENS].tobytes()) % replicas
            elif policy == "text":
                chosen = affinity.ranked(marks := marks_of(traced.tokens()), idle)[0]
                affinity.sent(chosen, marks, cache_tokens)
            replays[chosen].serve(traced)
            loads[chosen] += 1, len(traced)
        total = int(loads[:, 1].sum())
        ratios = (
            sum(replay.found for replay in replays) / total,
            sum(replay.used for replay in replays) / total,
        )
        outcomes.append(
            Routing(policy, cache_tokens, *ratios, *(loads.max(0) / loads.mean(0)).tolist())
        )
    return outcomes
