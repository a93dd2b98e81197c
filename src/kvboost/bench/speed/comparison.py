"""Compares KVBoost with peer engines: medians of interleaved rounds, timed outside the call."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed.engines import EngineUnderTest, KVBoostEngine, Run
from kvboost.bench.speed.roofline import Limits, roofline_ms
from kvboost.bench.speed.workloads import Workload
from kvboost.sampling.divergence import divergence

# A peer setting that is this many times slower than another in the first round is dropped from the
# later rounds. It also skips long prefills of half to twice the length on which it was dropped.
DROP_FACTOR = 1.5
# A setting that is this many times slower on a short prefill at the start skips all long prefills.
SKIP_FACTOR = 3
LONG_PREFILL = 200  # tokens

Report = Callable[[str, float], None]  # takes a progress text and the fraction done


@dataclass(frozen=True)
class Timing:
    """One engine's time over the rounds: TTFT in milliseconds, or milliseconds per token."""

    name: str
    median: float
    least: float
    most: float


@dataclass(frozen=True)
class Outcome:
    """The result of the comparison on one workload."""

    workload: str
    timed: str
    prompt_tokens: int
    reused: float
    exact: bool
    kvboost: Timing
    floor: float | None  # the roofline time
    peers: dict[str, Timing]  # each at its fastest setting
    speedup: float | None  # over the faster peer
    divergence: float | None  # KL of the first token's distribution, against that peer
    speedup_over_no_cache: float | None


class Comparison:
    """Times workloads on KVBoost and on each setting of the peer engines.

    Settings that are clearly slower than another of the same peer are dropped, to save time.
    """

    def __init__(
        self, engine: KVBoost, peers: Sequence[EngineUnderTest], limits: Limits | None
    ) -> None:
        self._engine, self._peers, self._limits = engine, peers, limits
        self._kvboost = KVBoostEngine(engine)
        warm_up = Workload("", ("Warm up " * 20,), ("Warm up " * 24,), "decoding", 2)
        for tested in (self._kvboost, *peers):
            _time(tested, warm_up)
        short_prefill = Workload("", (), ("Warm up " * 48,))
        times = {
            tested: min(_time(tested, short_prefill)[1] for _ in range(2))
            for tested in peers
            if tested.supports(short_prefill)
        }
        self._too_slow = _slower(times, SKIP_FACTOR)
        self._dropped: list[tuple[EngineUnderTest, int]] = []  # with the prefill's length

    def run(self, workloads: Sequence[Workload], rounds: int, report: Report) -> list[Outcome]:
        outcomes = []
        for done, workload in enumerate(workloads):
            times: dict[EngineUnderTest, list[float]] = {
                tested: [] for tested in self._engines_for(workload)
            }
            runs: dict[EngineUnderTest, Run] = {}
            for number in range(rounds):
                for tested in times:
                    status = f"{workload.name}, round {number + 1} of {rounds}: {tested.name}"
                    report(status, (done + number / rounds) / len(workloads))
                    runs[tested], milliseconds = _time(tested, workload)
                    times[tested].append(milliseconds)
                if not number:
                    self._drop_slow_settings(workload, times)
            timings = {
                tested: Timing(tested.name, median(t), min(t), max(t))
                for tested, t in times.items()
            }
            outcomes.append(self._outcome(workload, timings, runs))
        return outcomes

    def _engines_for(self, workload: Workload) -> list[EngineUnderTest]:
        """Return the engines to time on `workload`, without those known to be too slow for it."""

        def is_skipped(peer: EngineUnderTest) -> bool:
            prefill = self._prefill_tokens(peer, workload)
            was_dropped = any(
                setting is peer and n < 2 * prefill < 4 * n for setting, n in self._dropped
            )
            return prefill >= LONG_PREFILL and (was_dropped or peer in self._too_slow)

        peers = [peer for peer in self._peers if peer.supports(workload) and not is_skipped(peer)]
        return [self._kvboost, *peers]

    def _prefill_tokens(self, peer: EngineUnderTest, workload: Workload) -> int:
        """Return the number of prompt tokens that `peer` has to prefill in `workload`."""
        tokenizer = self._engine.tokenizer
        cached = workload.best_prefix(tokenizer)[0] if peer.caches else 0
        return len(tokenizer.encode(workload.prompts[0])) - cached

    def _drop_slow_settings(
        self, workload: Workload, times: dict[EngineUnderTest, list[float]]
    ) -> None:
        """Remove from `times` the settings that were too slow in the first round."""
        first_round = {tested: rounds[0] for tested, rounds in times.items()}
        for setting in _slower(first_round, DROP_FACTOR):
            del times[setting]
            self._dropped.append((setting, self._prefill_tokens(setting, workload)))

    def _outcome(
        self,
        workload: Workload,
        timings: dict[EngineUnderTest, Timing],
        runs: dict[EngineUnderTest, Run],
    ) -> Outcome:
        ours, results = timings.pop(self._kvboost), self._kvboost.results
        ranked = sorted(timings, key=lambda tested: timings[tested].median)
        uncached = [tested for tested in ranked if not tested.caches]
        runner, logits = client_of(self._engine).runner, runs[self._kvboost].logits
        return Outcome(
            workload=workload.name,
            timed=workload.timed,
            prompt_tokens=results[0].prompt_tokens,
            reused=results[0].kv_reuse_ratio,
            exact=results[0].exact,
            kvboost=ours,
            floor=roofline_ms(self._limits, runner, workload, results) if self._limits else None,
            peers={tested.family: timings[tested] for tested in reversed(ranked)},
            speedup=timings[ranked[0]].median / ours.median if ranked else None,
            divergence=divergence(runs[ranked[0]].logits, logits) if ranked else None,
            speedup_over_no_cache=timings[uncached[0]].median / ours.median if uncached else None,
        )


def _slower(times: dict[EngineUnderTest, float], factor: float) -> set[EngineUnderTest]:
    """Return the settings that take over `factor` times as long as the best of their kind.

    Settings are of one kind if they belong to the same peer, and both cache or both do not.
    """

    def best_of_kind(setting: EngineUnderTest) -> float:
        return min(
            t
            for other, t in times.items()
            if (other.family, other.caches) == (setting.family, setting.caches)
        )

    return {setting for setting, taken in times.items() if taken > factor * best_of_kind(setting)}


def _time(tested: EngineUnderTest, workload: Workload) -> tuple[Run, float]:
    """Prepare and run a workload, and return the run with its time in the unit of `Timing`."""
    tested.prepare(workload)
    start = time.perf_counter()
    run = tested.run(workload)
    end = time.perf_counter()
    if workload.timed == "decoding" and run.first_token_at:
        return run, 1000 * (end - run.first_token_at) / (workload.new_tokens - 1)
    return run, 1000 * (end - start) / (workload.new_tokens * len(workload.prompts))
