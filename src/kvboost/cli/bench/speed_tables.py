"""Prints the results of the speed benchmark as tables."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from kvboost.cli.terminal import duration, format_setting, out, print_table, printable

if TYPE_CHECKING:
    from kvboost.bench.speed.accuracy import Accuracy
    from kvboost.bench.speed.breakdown import Breakdown
    from kvboost.bench.speed.comparison import Outcome, Timing
    from kvboost.bench.speed.run import Overheads
    from kvboost.bench.speed.startup import Start


def show(setting: dict[str, Any], parts: dict[str, Any]) -> None:
    out.print(printable(format_setting(setting)))
    if "race" in parts:
        _comparison("Comparison with peer engines", parts["race"])
        for outcome in (each for each in parts["race"] if each.peers):
            fastest = "; ".join(each.name for each in outcome.peers.values())
            out.print(f"{outcome.workload}: {fastest}", style="dim")
    if parts.get("breakdown"):
        _breakdown(parts["breakdown"])
    if "lengths" in parts:
        _comparison("By prompt length", parts["lengths"])
    for model, outcomes in parts.get("models", {}).items():
        _comparison(model, outcomes)
    if "overheads" in parts:
        _overheads(parts["overheads"])
    if "accuracy" in parts:
        _accuracy(parts["accuracy"])
    if "startup" in parts:
        _startup(parts["startup"])
    for name, error in parts.get("failures", {}).items():
        out.print(printable(f"{name} failed: {error}"))


def _comparison(title: str, outcomes: Sequence["Outcome"]) -> None:
    peers = sorted({name for each in outcomes for name in each.peers}, key=str.lower)
    print_table(title, [_comparison_row(each, peers) for each in outcomes])


def _comparison_row(outcome: "Outcome", peers: list[str]) -> dict[str, str]:
    def figure(milliseconds: float) -> str:
        is_rate = outcome.timed != "first token"
        return f"{1000 / milliseconds:.1f}/s" if is_rate else duration(milliseconds)

    def with_spread(timing: "Timing | None") -> str:
        if not timing:
            return ""
        spread = (timing.most - timing.least) / 2 / timing.median
        return figure(timing.median) + (f" ±{spread:.0%}" if spread else "")

    uncached = outcome.speedup_over_no_cache
    return {
        "workload": outcome.workload,
        "tokens": f"{outcome.prompt_tokens:,}",
        "reused": f"{outcome.reused:.0%}",
        "exact": "yes" if outcome.exact else "no",
        "KL": "" if outcome.divergence is None else f"{outcome.divergence:.3f}",
        "roofline": figure(outcome.floor) if outcome.floor else "",
        "KVBoost": with_spread(outcome.kvboost),
        **{name: with_spread(outcome.peers.get(name)) for name in peers},
        "speed-up": f"{outcome.speedup:.2f}x" if outcome.speedup else "",
        "vs no cache": f"{uncached:.1f}x" if uncached else "",
    }


def _breakdown(breakdowns: Sequence["Breakdown"]) -> None:
    rows = [
        {
            "workload": breakdown.workload,
            **{stage: f"{ms:.1f}" for stage, ms in breakdown.stages.items()},
            "total": f"{breakdown.total:.1f}",
        }
        for breakdown in breakdowns
    ]
    print_table("One request by stage, in ms", rows)


def _overheads(overheads: "Overheads") -> None:
    rows = [
        {
            "tokens": f"{miss.prompt_tokens:,}",
            "forward passes": f"{miss.passes:.2f}",
            "other, no cache": f"{miss.rest_in_baseline:.2f}",
            "other, on a miss": f"{miss.rest_on_miss:.2f}",
            "overhead": f"{miss.overhead:.2%}",
        }
        for miss in overheads.misses
    ]
    print_table("Cache miss overhead, in ms", rows)
    rows = [
        {
            "cached tokens": f"{matching.cached_tokens:,}",
            "miss": f"{matching.miss:.2f}",
            "prefix": f"{matching.prefix:.2f}",
            "passages": f"{matching.passages:.2f}",
        }
        for matching in overheads.matching
    ]
    print_table("Matching 8,000 tokens, in ms", rows)
    rows = [
        {
            "turn": str(number),
            "tokens": f"{turn.prompt_tokens:,}",
            "reused": f"{turn.reused:.0%}",
            "TTFT": duration(turn.ttft_ms),
        }
        for number, turn in enumerate(overheads.conversation, 1)
    ]
    if rows:  # a model without a chat template has no conversation
        print_table("Multi-turn conversation", rows)
    memory = overheads.memory
    megabytes = asdict(memory) | {"other": memory.peak - memory.weights - memory.cache}
    print_table("Memory, in MB", [{name: f"{size:,.0f}" for name, size in megabytes.items()}])


def _accuracy(accuracies: Sequence["Accuracy"]) -> None:
    rows = [
        {
            "engine": accuracy.engine,
            "tokens": f"{accuracy.tokens:,}",
            "KL": f"{accuracy.divergence:.4f}",
            "same top token": f"{accuracy.same_top_token:.1%}",
        }
        for accuracy in accuracies
    ]
    print_table("Against the 16-bit model", rows)


def _startup(starts: Sequence["Start"]) -> None:
    rows = [
        {
            "": start.command,
            "time": f"{start.seconds:.2f} s",
            "vs imports": f"{start.over_imports:.2f}x",
            "peak MB": f"{start.peak_megabytes:,.0f}",
        }
        for start in starts
    ]
    print_table("Process start to one token", rows)
