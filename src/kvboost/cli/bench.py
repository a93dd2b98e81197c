"""`kvboost bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kvboost import checks
from kvboost.bench.workloads import NAMES, workloads
from kvboost.cli.flags import SMALL_MODEL, Given, Json, Model, with_flags
from kvboost.cli.quality import chunks, quality
from kvboost.cli.terminal import (
    duration,
    load_engine,
    out,
    print_json,
    print_table,
    progress,
)
from kvboost.errors import OptionError
from kvboost.options import Options

if TYPE_CHECKING:
    from kvboost.bench.speed import Outcome, Timing

app = typer.Typer(rich_markup_mode=None)
app.command()(quality)
app.command()(chunks)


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
    print_table(setting, [*columns, "over no cache"], [_speed_row(each) for each in outcomes])
    for outcome in outcomes:
        out.print(f"{outcome.workload}: the fastest peer was {outcome.peer.name}", style="dim")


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
