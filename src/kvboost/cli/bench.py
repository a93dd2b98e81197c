"""`kvboost bench` and `kvboost bench quality`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table

from kvboost import checks
from kvboost.bench.questions import parse_passages
from kvboost.bench.workloads import NAMES, workloads
from kvboost.cli.flags import SMALL_MODEL, Given, Json, Model, with_flags
from kvboost.cli.terminal import (
    duration,
    load_engine,
    out,
    print_json,
    printable,
    progress,
    read_text,
)
from kvboost.errors import OptionError
from kvboost.options import Options, RecomputeStrategy

if TYPE_CHECKING:
    from kvboost.bench.speed import Outcome, Timing

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
@with_flags(options=Options)
def speed(
    options: Given,
    context: typer.Context,
    model: Model = SMALL_MODEL,
    workload: Annotated[
        list[str] | None, typer.Option(help=f"Run only these, of: {', '.join(NAMES)}.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Times to run each.")] = 3,
    passages: Annotated[int, typer.Option(min=1, max=40, help="Passages in a prompt.")] = 11,
    as_json: Json = False,
) -> None:
    """Race KVBoost against transformers at its best. Run nothing else meanwhile."""
    if context.invoked_subcommand:
        sources = (context.get_parameter_source(name) for name in context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise OptionError(f"put the flags after `{context.invoked_subcommand}`")
        return
    names = [checks.checked("--workload", name, checks.one_of(NAMES)) for name in workload or NAMES]
    with load_engine(model, options) as engine:
        from kvboost.bench.measures import machine
        from kvboost.bench.speed import load_peers, race

        peers = load_peers(model, engine)
        chosen = [each for each in workloads(engine.tokenizer, passages) if each.name in names]
        with progress() as report:
            outcomes = race(engine, peers, chosen, rounds, report)
        setting = {"model": model, **machine(engine), "rounds": rounds}
    if as_json:
        print_json(setting | {"workloads": [asdict(outcome) for outcome in outcomes]})
        return
    columns = ["workload", "tokens", "reused", "KL", "KVBoost", "transformers", "speed-up"]
    _print_table(setting, [*columns, "over no cache"], [_speed_row(each) for each in outcomes])
    for outcome in outcomes:
        out.print(f"{outcome.workload}: the fastest peer was {outcome.peer.name}", style="dim")


@app.command()
@with_flags(options=Options)
def quality(
    options: Given,
    file: Annotated[Path, typer.Argument(help="JSON Lines of passages with questions.")],
    model: Model = SMALL_MODEL,
    questions: Annotated[int, typer.Option(min=1, help="How many to ask.")] = 60,
    as_json: Json = False,
) -> None:
    """Compare answers on moved passages with those of a full read, for each repair strategy."""
    passages = parse_passages(read_text(file), str(file))
    only = options.get("recompute_strategy")
    engines = {
        str(strategy): load_engine(model, options | {"recompute_strategy": strategy})
        for strategy in ([only] if only else RecomputeStrategy)
    }
    from kvboost.bench.measures import machine
    from kvboost.bench.quality import measure

    with progress() as report:
        scores = measure(engines, passages, questions, report)
    setting = {"model": model, **machine(next(iter(engines.values())))}
    if as_json:
        print_json(setting | {"strategies": [asdict(score) for score in scores]})
        return
    rows = [
        [s.strategy, str(s.questions), f"{s.divergence:.3f}"]
        + [f"{share:.1%}" for share in (s.same_answer, s.found, s.reused)]
        for s in scores
    ]
    _print_table(setting, ["strategy", "questions", "KL", "same answer", "found", "reused"], rows)


def _speed_row(outcome: "Outcome") -> list[str]:
    def figure(timing: "Timing") -> str:
        is_rate = outcome.timed != "first token"
        value = f"{1000 / timing.median:.1f}/s" if is_rate else duration(timing.median)
        return f"{value} ±{(timing.most - timing.least) / 2 / timing.median:.0%}"

    uncached = outcome.speedup_over_no_cache
    return [
        outcome.workload,
        f"{outcome.prompt_tokens:,}",
        f"{outcome.reused:.0%}",
        f"{outcome.divergence:.3f}",
        figure(outcome.kvboost),
        figure(outcome.peer),
        f"{outcome.speedup:.1f}x",
        f"{uncached:.1f}x" if uncached else "",
    ]


def _print_table(setting: dict[str, Any], columns: list[str], rows: list[list[str]]) -> None:
    out.print(printable(", ".join(f"{name} {value}" for name, value in setting.items())))
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
    for number, column in enumerate(columns):
        table.add_column(column, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    out.print(table)
