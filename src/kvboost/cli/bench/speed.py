"""`kvboost bench` without a subcommand: the speed benchmark against peer engines."""

import shutil
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from kvboost import checks
from kvboost.bench.speed.plan import PARTS, PEERS, QUICK, VLLM_DTYPES, WORKER_PEERS, Plan
from kvboost.bench.speed.workloads import NAMES
from kvboost.cli.bench import speed_tables
from kvboost.cli.engines import load_engine, reject_persistent_tiers
from kvboost.cli.files import check_plot
from kvboost.cli.flags import SMALL_MODEL, FlagValues, Json, Model, Repeated, with_flags
from kvboost.cli.terminal import err, print_json, progress_bar
from kvboost.errors import OptionError
from kvboost.options import Options


@with_flags(options=Options)
def speed(
    options: FlagValues,
    context: typer.Context,
    model: Model = SMALL_MODEL,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick",
            help=f"Run one round on short prompts, of: {', '.join(QUICK.parts)}.",
        ),
    ] = False,
    part: Annotated[
        Repeated,
        typer.Option(
            help=f"Part of the benchmark to run: {', '.join(PARTS)}. `race` compares with peer "
            "engines, and `breakdown` splits TTFT by stage. Repeatable. Default: those two."
        ),
    ] = None,
    peer: Annotated[
        Repeated,
        typer.Option(
            help=f"Peer engine to compare with: {', '.join(PEERS)} or none. Repeatable. Default: "
            "llama.cpp and transformers."
        ),
    ] = None,
    openvino_python: Annotated[
        Path | None,
        typer.Option(
            help="Python interpreter with OpenVINO GenAI and optimum-intel. Adds it as a peer."
        ),
    ] = None,
    vllm_python: Annotated[
        Path | None,
        typer.Option(help="Python interpreter with vLLM's CPU build. Adds vLLM as a peer."),
    ] = None,
    vllm_dtype: Annotated[
        Repeated,
        typer.Option(help="Dtype to run vLLM in. Repeatable. Default: bfloat16 and float32."),
    ] = None,
    vllm_eager: Annotated[
        bool,
        typer.Option(
            "--vllm-eager", help="Run vLLM in eager mode, to save minutes of compilation."
        ),
    ] = False,
    export_dir: Annotated[
        Path | None,
        typer.Option(
            help="Folder for models exported to OpenVINO. Default: ~/.cache/kvboost/exports."
        ),
    ] = None,
    source_model: Annotated[
        str | None,
        typer.Option(
            help="The 16-bit checkpoint that a quantized --model was made from. The `accuracy` "
            "part compares with it. OpenVINO quantizes it to about the size of the GGUF file."
        ),
    ] = None,
    contenders_only: Annotated[
        bool,
        typer.Option(
            "--contenders-only",
            help="Save time by running only one round of peers that are far behind the fastest.",
        ),
    ] = False,
    workload: Annotated[
        Repeated,
        typer.Option(help=f"Workload to run: {', '.join(NAMES)}. Repeatable. Default: all."),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Number of times to run each measurement. Default: 3.")
    ] = None,
    passages: Annotated[
        int | None,
        typer.Option(min=1, max=88, help="Number of passages in each prompt. Default: 11."),
    ] = None,
    length: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=16_000, help="Prompt length in tokens for the `lengths` part. Repeatable."
        ),
    ] = None,
    sweep_model: Annotated[
        Repeated, typer.Option(help="Model to measure in the `models` part. Repeatable.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="PNG file in which to plot the `race` part.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Benchmark speed, quality and memory.

    Without a subcommand, this compares KVBoost's speed with peer engines, each at its fastest
    settings. Run it on an otherwise idle machine.
    """
    if context.invoked_subcommand:
        sources = (context.get_parameter_source(name) for name in context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise OptionError(f"put the flags after `{context.invoked_subcommand}`")
        return
    named = _select("--peer", peer, (*PEERS, "none"))
    interpreters = _interpreters({"openvino": openvino_python, "vllm": vllm_python}, named)
    peers = {*(named or Plan.peers), *interpreters}
    overrides: dict[str, Any] = {
        "parts": _select("--part", part, PARTS),
        "workloads": _select("--workload", workload, NAMES),
        "rounds": rounds,
        "passages": passages,
        "lengths": tuple(length or ()),
        "models": tuple(sweep_model or ()),
        "interpreters": interpreters,
        "exports": export_dir and export_dir.absolute(),
        "vllm_dtypes": _select("--vllm-dtype", vllm_dtype, tuple(VLLM_DTYPES)),
        "source_model": source_model,
        "contenders_only": contenders_only,
    }
    plan = replace(
        QUICK if quick else Plan(), **{k: value for k, value in overrides.items() if value}
    )
    plan = replace(plan, peers=tuple(x for x in PEERS if x in peers), vllm_compiles=not vllm_eager)
    reject_persistent_tiers(options)
    if plot:
        check_plot(plot)
        if "race" not in plan.parts:
            raise OptionError("--plot draws the comparison with peer engines, so add --part race")

    with load_engine(model, options) as engine:
        from kvboost.bench.machine import machine
        from kvboost.bench.speed.peers import why_left_out
        from kvboost.bench.speed.run import Benchmark
        from kvboost.model import gguf_path

        if "accuracy" in plan.parts and not source_model and gguf_path(model, engine.options):
            raise OptionError(
                "--part accuracy needs the file's 16-bit checkpoint: give --source-model"
            )
        reasons = {name: why_left_out(name, model, engine, plan) for name in plan.peers}
        for name, reason in reasons.items():
            if reason and name in ("llama.cpp", *WORKER_PEERS) and name in (*named, *interpreters):
                raise OptionError(f"{name} cannot be compared: {reason}")
            if reason:
                err.print(f"{name} is left out: {reason}")
        with progress_bar() as report:
            benchmark = Benchmark(engine, model, options, plan, report)
            parts = dict(benchmark.parts())
        setting = {"model": model, **machine(engine), "rounds": plan.rounds}
        if "llama.cpp" in plan.peers and not reasons["llama.cpp"]:
            setting["llama-cpp-python"] = version("llama-cpp-python")
        setting |= benchmark.notes.versions
        if benchmark.notes.failures:
            parts["failures"] = benchmark.notes.failures
        if benchmark.limits:
            setting |= {name: round(value, 1) for name, value in asdict(benchmark.limits).items()}
    if as_json:
        print_json(setting | parts)
    else:
        speed_tables.show(setting, parts)
    if plot:
        from kvboost.bench.speed.plot import plot as draw

        draw(parts["race"], f"{model}, {setting['threads']} threads, {setting['kernels']}", plot)


def _interpreters(given: dict[str, Path | None], peers: tuple[str, ...]) -> dict[str, Path]:
    """Validate the interpreters of the worker peers, and return those that were given."""
    found = {}
    for name, python in given.items():
        if python is None and name in peers:
            raise OptionError(f"--peer {name} needs --{name}-python, a Python that has it")
        if python is not None:
            if not (program := shutil.which(str(python))):
                raise OptionError(f"--{name}-python must be a Python interpreter, not {python}")
            found[name] = Path(program).absolute()  # following a link would leave its environment
    return found


def _select(flag: str, values: Repeated, names: tuple[str, ...]) -> tuple[str, ...]:
    """Validate a repeated flag's values against `names`, and return them in that order."""
    chosen = [checks.checked(flag, value, checks.one_of(names)) for value in values or ()]
    return tuple(name for name in names if name in chosen)
