"""`kvboost bench quality`: measures the accuracy cost of reusing moved text."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvboost import checks
from kvboost.bench.quality.questions import parse_multi_hop, parse_passages
from kvboost.bench.quality.result_cache import ResultCache
from kvboost.bench.quality.tasks import (
    GENERATED,
    MULTI_HOP,
    MULTI_HOP_PASSAGES,
    ON_PASSAGES,
    SPLITS,
    TASKS,
    TRACE,
    TaskData,
    cases_of,
)
from kvboost.cli.engines import load_engine, load_quantized, reject_persistent_tiers
from kvboost.cli.files import check_plot, read_prompts, read_text
from kvboost.cli.flags import SMALL_MODEL, FlagValues, Json, Model, Quantized, with_flags
from kvboost.cli.terminal import err, format_setting, print_json, print_table, progress
from kvboost.errors import OptionError, PromptError
from kvboost.options import Options, RecomputeStrategy

if TYPE_CHECKING:
    from kvboost.bench.quality.summary import Loss, TaskSummary

DEFAULT_RESULT_CACHE = Path("~/.cache/kvboost/quality.sqlite")


@with_flags(options=Options)
def quality(
    options: FlagValues,
    file: Annotated[
        Path | None,
        typer.Argument(
            help="JSON Lines file of passages with questions and answers, needed by these tasks: "
            f"{', '.join(ON_PASSAGES)}."
        ),
    ] = None,
    model: Model = SMALL_MODEL,
    task: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Task to run: {', '.join(TASKS)}. Repeatable. Default: multi-hop and trace "
            "if their files are given, otherwise the generated tasks and those on FILE."
        ),
    ] = None,
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            help="Recompute strategy to compare. Repeatable. Default: --recompute-strategy if "
            "given, otherwise all."
        ),
    ] = None,
    ratio: Annotated[
        list[float] | None,
        typer.Option(help="Recompute ratio to compare. Repeatable. Default: --recompute-ratio."),
    ] = None,
    cases: Annotated[
        int, typer.Option(min=1, max=100_000, help="Number of cases for each task.")
    ] = 24,
    split: Annotated[
        str,
        typer.Option(help="Data split: tune (the first half of each file) or test (the second)."),
    ] = "test",
    timed: Annotated[
        int, typer.Option(min=0, help="Number of cases of each task on which TTFT is measured.")
    ] = 3,
    notebook: Annotated[
        Path,
        typer.Option(
            help="SQLite file that stores answers, so that an interrupted run can resume."
        ),
    ] = DEFAULT_RESULT_CACHE,
    plot: Annotated[
        Path | None, typer.Option(help="PNG file in which to plot quality against speed.")
    ] = None,
    as_json: Json = False,
    multi_hop: Annotated[
        Path | None,
        typer.Option(
            help="JSON Lines file of questions on several passages, for the multi-hop tasks."
        ),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(
            help="JSON Lines file of prompts, in the order of sending, for the `trace` task."
        ),
    ] = None,
    quantized: Quantized = None,
) -> None:
    """Compare answer quality with KV reuse and full prefill.

    Each task is scored with moved text (cached KV reused at new positions) under each recompute
    strategy and ratio.
    """
    files = dict.fromkeys(ON_PASSAGES, file) | {MULTI_HOP: multi_hop, TRACE: trace}
    files[MULTI_HOP_PASSAGES] = multi_hop
    with_own_file = [name for name in (MULTI_HOP, TRACE) if files[name]]
    tasks = task or with_own_file or [*(ON_PASSAGES if file else ()), *GENERATED]
    tasks = [checks.checked("--task", name, checks.one_of(TASKS)) for name in tasks]
    checks.checked("--split", split, checks.one_of(SPLITS))
    reject_persistent_tiers(options)
    resolved = Options.resolve(options)
    given_strategy = Options.with_environment(options).get("recompute_strategy")
    settings = _settings(resolved, strategy or [given_strategy], ratio)
    data = TaskData(
        parse_passages(read_text(file), str(file)) if file else [],
        parse_multi_hop(read_text(multi_hop), str(multi_hop)) if multi_hop else [],
        [prompt for _, prompt in read_prompts(trace)] if trace else [],
    )
    for name in tasks:
        if name in ON_PASSAGES and len(data.passages) < 2:
            raise PromptError(f"the task {name} needs a file of at least two passages")
        if name in files and not files[name]:
            raise PromptError(
                f"the task {name} needs a file; give --{name.removesuffix('-passages')}"
            )
    if plot:
        check_plot(plot)
        if tasks == [TRACE]:
            raise OptionError("--plot draws quality against time, and a trace is not timed")
        if not timed:
            raise OptionError("--plot draws quality against time, so --timed must be above 0")

    with (
        closing(ResultCache(notebook.expanduser())) as answers,
        load_engine(model, options) as engine,
        load_quantized(quantized, options) as other,
    ):
        from kvboost.bench.machine import machine
        from kvboost.bench.quality.run import Evaluator
        from kvboost.bench.quality.summary import summarize_task

        rows: list[TaskSummary] = []
        with progress() as report:
            evaluator = Evaluator(engine, answers, report, other)
            for name in tasks:
                found = cases_of(name, split, cases, data, engine.tokenizer)
                if not found:
                    raise PromptError(f"the {split} half of {files[name]} holds no questions")
                if not (task_cases := evaluator.tokenized(found)):
                    raise PromptError(f"every case of {name} is longer than the model's context")
                if skipped := len(found) - len(task_cases):
                    err.print(
                        f"{name}: {skipped} cases are longer than the context, and are skipped"
                    )
                rows += summarize_task(evaluator, name, task_cases, settings, timed)
        setting = {"model": model, **machine(engine), "split": split}
        setting |= {"kv_cache_bits": resolved.kv_cache_bits}
    if as_json:
        print_json(setting | {"rows": rows})
    else:
        print_table(format_setting(setting), [x for row in rows for x in _lines(row)])
    if plot:
        from kvboost.bench.quality.plot import plot as draw

        draw(rows, model, plot)


def _settings(
    resolved: Options, strategies: list[Any], ratios: list[float] | None
) -> list[Options]:
    """Return the distinct options to compare, one for each strategy and ratio."""
    settings = []
    for strategy in strategies if any(strategies) else list(RecomputeStrategy):
        for ratio in [0] if strategy == "none" else ratios or [resolved.recompute_ratio]:
            settings.append(replace(resolved, recompute_strategy=strategy, recompute_ratio=ratio))
    return list(dict.fromkeys(settings))


def _lines(row: "TaskSummary") -> list[dict[str, str]]:
    """Return a setting's line, and below it the quantized model's for the same cases."""
    if not row.quantized_loss:
        return [_cells(row)]
    return [_cells(row), {"setting": "quantized", **_loss_cells(row.quantized_loss)}]


def _loss_cells(loss: "Loss") -> dict[str, str]:
    kl = loss.reply_divergence
    return {
        "reply KL": f"{kl.mean:.4f} ({kl.low:.4f}-{kl.high:.4f})",
        "same top token": f"{loss.same_top_token:.1%}",
    }


def _cells(row: "TaskSummary") -> dict[str, str]:
    gap, same = row.difference, row.same
    return {
        "task": row.task,
        "cases": str(row.cases),
        "setting": f"{row.strategy} {row.ratio:g}",
        "full prefill": f"{100 * row.full_score:.1f}",
        "score": f"{100 * row.score:.1f}",
        "difference": f"{100 * gap.low:+.1f} to {100 * gap.high:+.1f}",
        "same": f"{same.mean:.1%} ({100 * same.low:.0f}-{100 * same.high:.0f})",
        **_loss_cells(row.loss),
        "first-token KL": f"{row.divergence.mean:.3f}",
        "computed": f"{row.computed:.0%}",
        "recomputed": f"{row.recomputed:.0%}",
        "speed-up": f"{row.speedup:.1f}x" if row.speedup else "",
        "stale": "" if row.stale is None else str(row.stale),
    }
