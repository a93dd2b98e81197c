"""Races KVBoost against `transformers`: interleaved rounds, timed from outside, as medians."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from kvboost.bench.contenders import Contender, Ours, Run, stock_peers
from kvboost.bench.workloads import Workload
from kvboost.decode import divergence
from kvboost.engine import KVBoost
from kvboost.model import load_pretrained

# A setting of the peer that is this much slower than another in the first round is not run again.
OUTCLASSED = 1.5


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
    divergence: float  # of the first token, from the fastest peer's
    kvboost: Timing
    peer: Timing  # at its fastest setting
    speedup: float
    speedup_over_no_cache: float | None


def load_peers(name: str, engine: KVBoost) -> list[Contender]:
    models = [
        load_pretrained(name, replace(engine.options, dtype=dtype))[0].to(engine.device)
        for dtype in ("bfloat16", "float32")
    ]
    return stock_peers(models, engine.tokenizer)


def race(
    engine: KVBoost,
    peers: Sequence[Contender],
    workloads: Sequence[Workload],
    rounds: int,
    report: Callable[[str], None],
) -> list[Outcome]:
    ours = Ours(engine)
    warm_up = Workload("", ("Warm up " * 20,), ("Warm up " * 24,), "decoding", 2)
    for contender in (ours, *peers):
        contender.prepare(warm_up)
        contender.run(warm_up)

    outcomes = []
    for workload in workloads:
        times: dict[Contender, list[float]] = {c: [] for c in (ours, *peers) if c.suits(workload)}
        runs: dict[Contender, Run] = {}
        for number in range(rounds):
            for contender in times:
                report(f"{workload.name}, round {number + 1} of {rounds}: {contender.name}")
                runs[contender], milliseconds = _time(contender, workload)
                times[contender].append(milliseconds)
            if not number:
                times = {c: own for c, own in times.items() if not _outclassed(c, times, ours)}

        timings = {c: Timing(c.name, median(own), min(own), max(own)) for c, own in times.items()}
        own = timings.pop(ours)
        best = min(timings, key=lambda contender: timings[contender].median)
        uncached = [timing.median for contender, timing in timings.items() if not contender.caches]
        outcomes.append(
            Outcome(
                workload=workload.name,
                timed=workload.timed,
                prompt_tokens=len(engine.tokenizer.encode(workload.prompts[0])),
                reused=runs[ours].reused,
                divergence=divergence(runs[best].logits, runs[ours].logits),
                kvboost=own,
                peer=timings[best],
                speedup=timings[best].median / own.median,
                speedup_over_no_cache=min(uncached) / own.median if uncached else None,
            )
        )
    return outcomes


def _time(contender: Contender, workload: Workload) -> tuple[Run, float]:
    contender.prepare(workload)
    start = time.perf_counter()
    run = contender.run(workload)
    end = time.perf_counter()
    if workload.timed == "decoding" and run.first_token_at:
        return run, 1000 * (end - run.first_token_at) / (workload.new_tokens - 1)
    return run, 1000 * (end - start) / (workload.new_tokens * len(workload.prompts))


def _outclassed(contender: Contender, times: dict[Contender, list[float]], ours: Contender) -> bool:
    alike = [own[0] for c, own in times.items() if c is not ours and c.caches == contender.caches]
    return contender is not ours and times[contender][0] > OUTCLASSED * min(alike)
