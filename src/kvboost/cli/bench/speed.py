"""`kvboost bench` without a subcommand: the speed benchmark against peer engines."""

from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from kvboost import checks
from kvboost.bench.speed.plan import PARTS, PEERS, QUICK, Plan
from kvboost.bench.speed.workloads import NAMES
from kvboost.cli.bench import speed_tables
from kvboost.cli.engines import load_engine, reject_persistent_tiers
from kvboost.cli.files import check_plot
from kvboost.cli.flags import SMALL_MODEL, FlagValues, Json, Model, with_flags
from kvboost.cli.terminal import err, print_json, progress_bar
from kvboost.errors import OptionError
from kvboost.options import Options

Names = list[str] | None


@with_flags(options=Options)
def speed(
    options: FlagValues,
    context: typer.Context,
    model: Model = SMALL_MODEL,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run a small version of every part, once.")
    ] = False,
    part: Annotated[
        Names,
        typer.Option(
            help=f"Part of the benchmark to run: {', '.join(PARTS)}. The race is the comparison "
            "with peer engines. Repeatable. Default: race and breakdown."
        ),
    ] = None,
    peer: Annotated[
        Names,
        typer.Option(
            help=f"Peer engine to compare with: {', '.join(PEERS)} or none. Repeatable. Default: "
            "both."
        ),
    ] = None,
    workload: Annotated[
        Names, typer.Option(help=f"Workload to run: {', '.join(NAMES)}. Repeatable. Default: all.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Number of times to run each measurement. Default: 3.")
    ] = None,
    passages: Annotated[
        int | None,
        typer.Option(min=1, max=42, help="Number of passages in each prompt. Default: 11."),
    ] = None,
    length: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=16_000, help="Prompt length in tokens for the `lengths` part. Repeatable."
        ),
    ] = None,
    sweep_model: Annotated[
        Names, typer.Option(help="Model to measure in the `models` part. Repeatable.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="PNG file in which to plot the `race` part.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Benchmark speed, quality and memory.

    Without a subcommand, this compares KVBoost's speed with llama.cpp and transformers, each at its
    fastest settings. Run it on an otherwise idle machine.
    """
    if context.invoked_subcommand:
        sources = (context.get_parameter_source(name) for name in context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise OptionError(f"put the flags after `{context.invoked_subcommand}`")
        return
    overrides: dict[str, Any] = {
        "parts": _select("--part", part, PARTS),
        "peers": _select("--peer", peer, (*PEERS, "none")),
        "workloads": _select("--workload", workload, NAMES),
        "rounds": rounds,
        "passages": passages,
        "lengths": tuple(length or ()),
        "models": tuple(sweep_model or ()),
    }
    plan = replace(
        QUICK if quick else Plan(), **{k: value for k, value in overrides.items() if value}
    )
    reject_persistent_tiers(options)
    if plot:
        check_plot(plot)
        if "race" not in plan.parts:
            raise OptionError("--plot draws the comparison with peer engines, so add --part race")

    with load_engine(model, options) as engine:
        from kvboost.bench.machine import machine
        from kvboost.bench.speed.peers import why_no_llama
        from kvboost.bench.speed.run import Benchmark

        if "llama.cpp" in plan.peers and (reason := why_no_llama(model, engine)):
            if peer:
                raise OptionError(f"llama.cpp cannot be compared: {reason}")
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


def _select(flag: str, values: Names, names: tuple[str, ...]) -> tuple[str, ...]:
    """Validate a repeated flag's values against `names`, and return them in that order."""
    chosen = [checks.checked(flag, value, checks.one_of(names)) for value in values or ()]
    return tuple(name for name in names if name in chosen)
