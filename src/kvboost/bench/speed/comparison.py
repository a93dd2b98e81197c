"""Compares KVBoost with peer engines: medians of interleaved rounds, timed outside the call."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed.engines import EngineUnderTest, KVBoostEngine, PeerError, Run
from kvboost.bench.speed.roofline import Limits, roofline_ms
from kvboost.bench.speed.worker import WorkerPeer
from kvboost.bench.speed.workloads import Workload
from kvboost.sampling.divergence import divergence

# A peer setting that is this many times slower than another in the first round is dropped from the
# later rounds. It also skips long prefills of half to twice the length on which it was dropped.
DROP_FACTOR = 1.5
# A setting that is this many times slower on a short prefill at the start skips all long prefills.
SKIP_FACTOR = 3
# With `contenders_only`, a peer that is this many times slower than the fastest keeps the time of
# its first round, and skips the same prefills as a dropped setting.
CONTENDER_FACTOR = 1.3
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
    speedup: float | None  # over the fastest peer
    divergence: float | None  # first-token KL, against the fastest peer that gives logits
    speedup_over_no_cache: float | None


class Comparison:
    """Times workloads on KVBoost and on each setting of the peer engines.

    Settings that are clearly slower than another of the same peer are dropped, to save time.
    """

    def __init__(
        self,
        engine: KVBoost,
        peers: Sequence[EngineUnderTest],
        limits: Limits | None,
        failures: dict[str, str] | None = None,
        contenders_only: bool = False,
    ) -> None:
        """A setting that fails is left out from then on, and its error goes into `failures`."""
        self._engine, self._peers, self._limits = engine, list(peers), limits
        self._failures = {} if failures is None else failures
        self._contenders_only = contenders_only
        self._kvboost = KVBoostEngine(engine)
        warm_up = Workload("", ("Warm up " * 20,), ("Warm up " * 24,), "decoding", 2)
        for tested in (self._kvboost, *peers):
            self._try(tested, warm_up)
        short_prefill = Workload("", (), ("Warm up " * 48,))
        times: dict[EngineUnderTest, float] = {}
        for tested in [peer for peer in peers if peer.supports(short_prefill)] * 2:
            if timed := self._try(tested, short_prefill):
                times[tested] = min(timed[1], times.get(tested, timed[1]))
        self._too_slow = _slower({x: times[x] for x in self._peers if x in times}, SKIP_FACTOR)
        self._dropped: list[tuple[EngineUnderTest, int]] = []  # with the prefill's length

    def run(self, workloads: Sequence[Workload], rounds: int, report: Report) -> list[Outcome]:
        outcomes = []
        for done, workload in enumerate(workloads):
            times: dict[EngineUnderTest, list[float]] = {
                tested: [] for tested in self._engines_for(workload)
            }
            runs: dict[EngineUnderTest, Run] = {}
            far_behind: set[EngineUnderTest] = set()
            for number in range(rounds):
                for tested in [each for each in times if each not in far_behind]:
                    status = f"{workload.name}, round {number + 1} of {rounds}: {tested.name}"
                    report(status, (done + number / rounds) / len(workloads))
                    if timed := self._try(tested, workload):
                        runs[tested] = timed[0]
                        times[tested].append(timed[1])
                    else:
                        del times[tested]
                if not number:
                    far_behind = self._drop_slow_settings(workload, times)
            timings = {
                tested: Timing(tested.name, median(t), min(t), max(t))
                for tested, t in times.items()
            }
            outcomes.append(self._outcome(workload, timings, runs))
        return outcomes

    def _try(self, tested: EngineUnderTest, workload: Workload) -> tuple[Run, float] | None:
        """Time a workload, or return None if the engine fails now or has failed before."""
        if tested is not self._kvboost and tested not in self._peers:
            return None
        try:
            return _time(tested, workload)
        except PeerError as error:
            self._failures[tested.name] = str(error)
            self._peers.remove(tested)
            return None

    def _engines_for(self, workload: Workload) -> list[EngineUnderTest]:
        """Return the engines to time on `workload`, without those known to be too slow for it."""

        def is_skipped(peer: EngineUnderTest) -> bool:
            if peer in self._too_slow and isinstance(peer, WorkerPeer):  # it fills its own cache
                return workload.longest(self._engine.tokenizer) >= LONG_PREFILL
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
    ) -> set[EngineUnderTest]:
        """Remove from `times` the settings that were too slow in the first round.

        Return those that keep their time, but run no more rounds.
        """
        first_round = {x: rounds[0] for x, rounds in times.items() if x is not self._kvboost}
        slow = _slower(first_round, DROP_FACTOR)
        for setting in slow:
            del times[setting]
        far_behind = set()
        if self._contenders_only:
            limit = CONTENDER_FACTOR * min(first_round.values(), default=0)
            far_behind = {setting for setting, taken in first_round.items() if taken > limit}
        self._dropped += [(x, self._prefill_tokens(x, workload)) for x in slow | far_behind]
        return far_behind

    def _outcome(
        self,
        workload: Workload,
        timings: dict[EngineUnderTest, Timing],
        runs: dict[EngineUnderTest, Run],
    ) -> Outcome:
        ours, results = timings.pop(self._kvboost), self._kvboost.results
        ranked = sorted(timings, key=lambda tested: timings[tested].median)
        uncached = [tested for tested in ranked if not tested.caches]
        runner = client_of(self._engine).runner
        logits = [x for tested in ranked if (x := runs[tested].logits) is not None]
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
            divergence=divergence(logits[0], results[0].first_token_logits) if logits else None,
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
