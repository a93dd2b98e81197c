"""Prints the results of the speed benchmark as tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvboost.cli.terminal import duration, format_setting, out, print_table, printable

if TYPE_CHECKING:
    from kvboost.bench.speed.breakdown import Breakdown
    from kvboost.bench.speed.comparison import Outcome, Timing
    from kvboost.bench.speed.run import Overheads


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
        rows = [
            [x.engine, f"{x.tokens:,}", f"{x.divergence:.4f}", f"{x.same_top_token:.1%}"]
            for x in parts["accuracy"]
        ]
        print_table("Against the 16-bit model", ["engine", "tokens", "KL", "same top token"], rows)
    if "startup" in parts:
        rows = [
            [x.command, f"{x.seconds:.2f} s", f"{x.over_imports:.2f}x", f"{x.peak_megabytes:,.0f}"]
            for x in parts["startup"]
        ]
        print_table("Process start to one token", ["", "time", "vs imports", "peak MB"], rows)
    for name, error in parts.get("failures", {}).items():
        out.print(printable(f"{name} failed: {error}"))


def _comparison(title: str, outcomes: Sequence["Outcome"]) -> None:
    peers = sorted({name for each in outcomes for name in each.peers}, key=str.lower)
    rows = [_comparison_row(each, peers) for each in outcomes]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    print_table(title, columns, [[row[name] for name in columns] for row in rows])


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
        [breakdown.workload, *(f"{ms:.1f}" for ms in (*breakdown.stages.values(), breakdown.total))]
        for breakdown in breakdowns
    ]
    print_table("One request by stage, in ms", ["workload", *breakdowns[0].stages, "total"], rows)


def _overheads(overheads: "Overheads") -> None:
    rows = [
        [
            f"{m.prompt_tokens:,}",
            *(f"{ms:.2f}" for ms in (m.passes, m.rest_in_baseline, m.rest_on_miss)),
            f"{m.overhead:.2%}",
        ]
        for m in overheads.misses
    ]
    columns = ["tokens", "forward passes", "other, no cache", "other, on a miss", "overhead"]
    print_table("Cache miss overhead, in ms", columns, rows)
    rows = [
        [f"{m.cached_tokens:,}", *(f"{ms:.2f}" for ms in (m.miss, m.prefix, m.passages))]
        for m in overheads.matching
    ]
    print_table(
        "Matching 8,000 tokens, in ms", ["cached tokens", "miss", "prefix", "passages"], rows
    )
    rows = [
        [str(number), f"{turn.prompt_tokens:,}", f"{turn.reused:.0%}", duration(turn.ttft_ms)]
        for number, turn in enumerate(overheads.conversation, 1)
    ]
    print_table("Multi-turn conversation", ["turn", "tokens", "reused", "TTFT"], rows)
    peak, weights, cache = overheads.memory.peak, overheads.memory.weights, overheads.memory.cache
    row = [f"{megabytes:,.0f}" for megabytes in (peak, weights, cache, peak - weights - cache)]
    print_table("Memory, in MB", ["peak", "weights", "cache", "other"], [row])
