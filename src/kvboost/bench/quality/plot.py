"""Quality against time."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kvboost.bench.quality.rows import Row
from kvboost.options import RecomputeStrategy

COLUMNS = 3


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """A panel for each task, and a line for each strategy over its ratios."""
    tasks = list(dict.fromkeys(row.task for row in rows))
    across, down = min(COLUMNS, len(tasks)), -(-len(tasks) // COLUMNS)
    figure = Figure(figsize=(1.5 + 4 * across, 0.5 + 3.2 * down), layout="constrained")
    for number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(down, across, number, title=task)
        for colour, strategy in enumerate(RecomputeStrategy):
            own = [row for row in rows if (row.task, row.strategy) == (task, strategy)]
            times = [100 / (row.speedup or 1) for row in own]
            losses = [row.divergence for row in own]
            spread = (
                [max(0, x.mean - x.low) for x in losses],
                [max(0, x.high - x.mean) for x in losses],
            )
            if own:
                style = {"marker": "osD^"[colour], "color": f"C{colour}", "label": strategy}
                axes.errorbar(times, [x.mean for x in losses], spread, capsize=3, **style)  # type: ignore[arg-type]
        axes.set(xlim=(0, None), ylim=(0, None))
        if number == 1:
            axes.legend()
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("time to first token, % of a full read")
    figure.supylabel("KL of the first token, with 95% interval")
    figure.savefig(path, dpi=100)
