"""Plots the quality benchmark's KL divergence against TTFT."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from kvboost.bench.quality.summary import TaskSummary
from kvboost.options import RecomputeStrategy

COLUMNS = 3


def plot(summaries: Sequence[TaskSummary], title: str, path: Path) -> None:
    """Draw a panel for each task, with a line for each recompute strategy over its ratios."""
    tasks = list(dict.fromkeys(summary.task for summary in summaries if summary.speedup))
    num_columns, num_rows = min(COLUMNS, len(tasks)), -(-len(tasks) // COLUMNS)
    figure = Figure(figsize=(1.5 + 4 * num_columns, 0.5 + 3.2 * num_rows), layout="constrained")
    for number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(num_rows, num_columns, number, title=task)
        for colour, strategy in enumerate(RecomputeStrategy):
            points = [
                summary
                for summary in summaries
                if (summary.task, summary.strategy) == (task, strategy) and summary.speedup
            ]
            times = [100 / (summary.speedup or 1) for summary in points]
            divergences = [summary.loss.reply_divergence for summary in points]
            spread = (
                [max(0, x.mean - x.low) for x in divergences],
                [max(0, x.high - x.mean) for x in divergences],
            )
            if points:
                style = {"marker": "osD^"[colour % 4], "color": f"C{colour}", "label": strategy}
                axes.errorbar(times, [x.mean for x in divergences], spread, capsize=3, **style)  # type: ignore[arg-type]
        axes.set(xlim=(0, None), ylim=(0, None))
        if number == 1:
            axes.legend()
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("TTFT, % of a full prefill")
    figure.supylabel("KL over the reply, with 95% interval")
    figure.savefig(path, dpi=100)
