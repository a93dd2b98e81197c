"""Plots the comparison with peer engines as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kvboost.bench.speed.comparison import Outcome

COLOURS = {"KVBoost": "C0", "llama.cpp": "C1", "transformers": "C7", "OpenVINO": "C2", "vLLM": "C4"}


def plot(outcomes: Sequence[Outcome], title: str, path: Path) -> None:
    """Draw each workload's times as multiples of KVBoost's, with their range over the rounds."""
    timings = [{"KVBoost": outcome.kvboost} | outcome.peers for outcome in outcomes]
    names = list(dict.fromkeys(name for each in timings for name in each))
    step = 0.8 / len(names)
    figure = Figure(figsize=(8, 1.5 + 0.18 * len(names) * len(outcomes)), layout="constrained")
    axes = figure.add_subplot(xlabel="time, as a multiple of KVBoost's (shorter is faster)")
    for place, name in enumerate(names):
        label, colour = name, COLOURS.get(name, "C5")
        for row, outcome in enumerate(outcomes):
            if timing := timings[row].get(name):
                unit, y = outcome.kvboost.median, row - 0.4 + step * (place + 0.5)
                spread = [
                    [(timing.median - timing.least) / unit],
                    [(timing.most - timing.median) / unit],
                ]
                bar = axes.barh(
                    y, timing.median / unit, 0.9 * step, xerr=spread, color=colour, label=label
                )
                label = ""
                axes.bar_label(bar, fmt="%.1f", padding=3, fontsize=8)
    ticks = [
        outcome.workload + ("" if outcome.exact else "\n(approximate)") for outcome in outcomes
    ]
    axes.set_yticks(range(len(outcomes)), ticks)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)
