"""The `kvboost` command line. Commands import torch only when they run, so `--help` is fast."""

import atexit
import io
import os
import sys
from typing import Annotated

import typer

import kvboost
from kvboost.cli import (
    audit,
    bench,
    cache,
    calibrate,
    chat,
    demo,
    doctor,
    explain,
    generate,
    serve,
    simulate,
    warm,
)
from kvboost.cli.terminal import one_line
from kvboost.errors import KVBoostError

app = typer.Typer(
    help="Run and serve Hugging Face models, reusing the KV cache of text at any position in the "
    "prompt.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # their local variables would leak prompts and access tokens
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvboost {kvboost.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


app.command()(demo.demo)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(explain.explain)
app.command()(audit.audit)
app.command()(calibrate.calibrate)
app.command()(warm.warm)
app.command()(simulate.simulate)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")


def main() -> None:
    """Run the command line. A `KVBoostError` prints one line and exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kvboost")
    except KVBoostError as error:
        print(f"Error: {one_line(str(error))}", file=sys.stderr)
        sys.exit(2)


def run() -> None:
    """Run the command line as the whole process.

    A `generate` that succeeds runs the exit handlers but skips the interpreter's teardown, which
    takes over a second once torch is imported. Its engine is closed and its KV is stored by then.
    """
    try:
        main()
    except SystemExit as ended:
        if ended.code or sys.argv[1:2] != ["generate"]:
            raise
        atexit._run_exitfuncs()  # noqa: SLF001
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(0)
