"""Plots the simulated hit rate against the cache size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kvboost.bench.simulate.replay import Outcome


def plot(outcomes: Sequence[Outcome], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="cache size, in tokens", xscale="log")
    ordered = sorted(outcomes, key=lambda outcome: outcome.cache_tokens)
    sizes = [outcome.cache_tokens for outcome in ordered]
    axes.plot(
        sizes, [100 * outcome.found_ratio for outcome in ordered], "o-", label="hits anywhere"
    )
    axes.plot(
        sizes, [100 * outcome.prefix_ratio for outcome in ordered], "s--", label="prefix caching"
    )
    axes.set(ylabel="hit rate, % of prompt tokens", ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)
