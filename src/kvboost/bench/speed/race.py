"""Races KVBoost against its peers: interleaved rounds, timed from outside, as medians."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed.contenders import Contender, Ours, Run
from kvboost.bench.speed.floor import Limits, floor_ms
from kvboost.bench.speed.workloads import Workload
from kvboost.sampling.divergence import divergence

# A setting of a peer that is this much slower than another in the first round is not run again;
# and if that was on a read of LONG tokens, then on no other such read either.
OUTCLASSED, LONG = 1.5, 200
HOPELESS = 3  # so much slower on a short read at the start, it sits out all such reads

Report = Callable[[str, float], None]  # what is being done, and the share that is done


@dataclass(frozen=True)
class Timing:
    """Milliseconds to the first token, or for a rate, milliseconds per token."""

    name: str
    median: float
    least: float
    most: float


@dataclass(frozen=True)
class Outcome:
    workload: str
    timed: str
    prompt_tokens: int
    reused: float
    exact: bool
    kvboost: Timing
    floor: float | None
    peers: dict[str, Timing]  # each at its fastest setting
    speedup: float | None  # over the faster peer
    divergence: float | None  # of the first token, from that peer's
    speedup_over_no_cache: float | None


class Race:
    def __init__(self, engine: KVBoost, peers: Sequence[Contender], limits: Limits | None) -> None:
        self._engine, self._ours, self._peers, self._limits = engine, Ours(engine), peers, limits
        warm_up = Workload("", ("Warm up " * 20,), ("Warm up " * 24,), "decoding", 2)
        for contender in (self._ours, *peers):
            _time(contender, warm_up)
        heat = Workload("", (), ("Warm up " * 48,))
        times = {c: min(_time(c, heat)[1] for _ in range(2)) for c in peers if c.suits(heat)}
        self._hopeless = _slower(times, HOPELESS)
        self._lost: list[tuple[Contender, int]] = []  # on reads of so many tokens

    def run(self, workloads: Sequence[Workload], rounds: int, report: Report) -> list[Outcome]:
        outcomes = []
        for done, workload in enumerate(workloads):
            times: dict[Contender, list[float]] = {c: [] for c in self._entrants(workload)}
            runs: dict[Contender, Run] = {}
            for number in range(rounds):
                for contender in times:
                    doing = f"{workload.name}, round {number + 1} of {rounds}: {contender.name}"
                    report(doing, (done + number / rounds) / len(workloads))
                    runs[contender], milliseconds = _time(contender, workload)
                    times[contender].append(milliseconds)
                if not number:
                    self._drop_outclassed(workload, times)
            timings = {c: Timing(c.name, median(t), min(t), max(t)) for c, t in times.items()}
            outcomes.append(self._outcome(workload, timings, runs))
        return outcomes

    def _entrants(self, workload: Workload) -> list[Contender]:
        def sits_out(peer: Contender) -> bool:
            read = self._tokens_read(peer, workload)
            lost = any(one is peer and n < 2 * read < 4 * n for one, n in self._lost)
            return read >= LONG and (lost or peer in self._hopeless)

        return [self._ours, *(c for c in self._peers if c.suits(workload) and not sits_out(c))]

    def _tokens_read(self, peer: Contender, workload: Workload) -> int:
        tokenizer = self._engine.tokenizer
        cached = workload.best_prefix(tokenizer)[0] if peer.caches else 0
        return len(tokenizer.encode(workload.prompts[0])) - cached

    def _drop_outclassed(self, workload: Workload, times: dict[Contender, list[float]]) -> None:
        for one in _slower({contender: own[0] for contender, own in times.items()}, OUTCLASSED):
            del times[one]
            self._lost.append((one, self._tokens_read(one, workload)))

    def _outcome(
        self, workload: Workload, timings: dict[Contender, Timing], runs: dict[Contender, Run]
    ) -> Outcome:
        own, results = timings.pop(self._ours), self._ours.results
        ranked = sorted(timings, key=lambda contender: timings[contender].median)
        uncached = [contender for contender in ranked if not contender.caches]
        runner, logits = client_of(self._engine).runner, runs[self._ours].logits
        return Outcome(
            workload=workload.name,
            timed=workload.timed,
            prompt_tokens=results[0].prompt_tokens,
            reused=results[0].kv_reuse_ratio,
            exact=results[0].exact,
            kvboost=own,
            floor=floor_ms(self._limits, runner, workload, results) if self._limits else None,
            peers={contender.family: timings[contender] for contender in reversed(ranked)},
            speedup=timings[ranked[0]].median / own.median if ranked else None,
            divergence=divergence(runs[ranked[0]].logits, logits) if ranked else None,
            speedup_over_no_cache=timings[uncached[0]].median / own.median if uncached else None,
        )


def _slower(times: dict[Contender, float], factor: float) -> set[Contender]:
    """Those that take so many times as long as another setting of the same peer."""

    def best_like(one: Contender) -> float:
        return min(t for c, t in times.items() if (c.family, c.caches) == (one.family, one.caches))

    return {one for one, taken in times.items() if taken > factor * best_like(one)}


def _time(contender: Contender, workload: Workload) -> tuple[Run, float]:
    contender.prepare(workload)
    start = time.perf_counter()
    run = contender.run(workload)
    end = time.perf_counter()
    if workload.timed == "decoding" and run.first_token_at:
        return run, 1000 * (end - run.first_token_at) / (workload.new_tokens - 1)
    return run, 1000 * (end - start) / (workload.new_tokens * len(workload.prompts))
