"""Hit rate against the cache's size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kvboost.bench.simulate.replay import Outcome


def plot(outcomes: Sequence[Outcome], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="cache size, in tokens", xscale="log")
    ordered = sorted(outcomes, key=lambda each: each.cache_tokens)
    sizes = [each.cache_tokens for each in ordered]
    axes.plot(sizes, [100 * each.found_ratio for each in ordered], "o-", label="any position")
    axes.plot(sizes, [100 * each.prefix_ratio for each in ordered], "s--", label="prefix only")
    axes.set(ylabel="prompt tokens found, %", ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)
