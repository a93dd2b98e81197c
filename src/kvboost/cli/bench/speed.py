"""`kvboost bench`."""

from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from kvboost import checks
from kvboost.bench.speed.plan import PARTS, PEERS, QUICK, Plan
from kvboost.bench.speed.workloads import NAMES
from kvboost.cli.bench import speed_tables
from kvboost.cli.engines import load_engine, refuse_lasting_tiers
from kvboost.cli.files import check_plot
from kvboost.cli.flags import SMALL_MODEL, Given, Json, Model, with_flags
from kvboost.cli.terminal import err, print_json, progress_bar
from kvboost.errors import OptionError
from kvboost.options import Options

Names = list[str] | None


@with_flags(options=Options)
def speed(
    options: Given,
    context: typer.Context,
    model: Model = SMALL_MODEL,
    quick: Annotated[bool, typer.Option("--quick", help="One of everything, small.")] = False,
    part: Annotated[
        Names, typer.Option(help=f"Of: {', '.join(PARTS)}. Default: the first two.")
    ] = None,
    peer: Annotated[Names, typer.Option(help=f"Of: {', '.join(PEERS)}, none.")] = None,
    workload: Annotated[Names, typer.Option(help=f"Of: {', '.join(NAMES)}.")] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Times to run each. Default: 3.")
    ] = None,
    passages: Annotated[
        int | None, typer.Option(min=1, max=42, help="Passages in a prompt. Default: 11.")
    ] = None,
    length: Annotated[
        list[int] | None, typer.Option(min=1, max=16_000, help="Tokens, for the part `lengths`.")
    ] = None,
    sweep_model: Annotated[Names, typer.Option(help="For the part `models`.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the race, as PNG.")] = None,
    as_json: Json = False,
) -> None:
    """Race KVBoost against llama.cpp and transformers at their best. Run nothing else meanwhile.

    --part, --peer, --workload, --length and --sweep-model repeat.
    """
    if context.invoked_subcommand:
        sources = (context.get_parameter_source(name) for name in context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise OptionError(f"put the flags after `{context.invoked_subcommand}`")
        return
    given: dict[str, Any] = {
        "parts": _among("--part", part, PARTS),
        "peers": _among("--peer", peer, (*PEERS, "none")),
        "workloads": _among("--workload", workload, NAMES),
        "rounds": rounds,
        "passages": passages,
        "lengths": tuple(length or ()),
        "models": tuple(sweep_model or ()),
    }
    plan = replace(QUICK if quick else Plan(), **{k: value for k, value in given.items() if value})
    refuse_lasting_tiers(options)
    if plot:
        check_plot(plot)
        if "race" not in plan.parts:
            raise OptionError("--plot draws the race, so add --part race")

    with load_engine(model, options) as engine:
        from kvboost.bench.measures import machine
        from kvboost.bench.speed.peers import why_no_llama
        from kvboost.bench.speed.run import Benchmark

        if "llama.cpp" in plan.peers and (reason := why_no_llama(model, engine)):
            if peer:
                raise OptionError(f"llama.cpp cannot race: {reason}")
            err.print(f"llama.cpp is left out, as {reason}")
        with progress_bar() as report:
            benchmark = Benchmark(engine, model, options, plan, report)
            parts = dict(benchmark.parts())
        setting = {"model": model, **machine(engine), "rounds": plan.rounds}
        if "llama.cpp" in plan.peers and not reason:
            setting["llama-cpp-python"] = version("llama-cpp-python")
        if benchmark.limits:
            setting |= {name: round(value, 1) for name, value in asdict(benchmark.limits).items()}
    if as_json:
        print_json(setting | parts)
    else:
        speed_tables.show(setting, parts)
    if plot:
        from kvboost.bench.speed.plot import plot as draw

        draw(parts["race"], f"{model}, {setting['threads']} threads, {setting['kernels']}", plot)


def _among(flag: str, given: Names, names: tuple[str, ...]) -> tuple[str, ...]:
    """In the order of `names`."""
    chosen = [checks.checked(flag, each, checks.one_of(names)) for each in given or ()]
    return tuple(name for name in names if name in chosen)
