"""`kvboost generate`."""

import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from kvboost.cli.engines import load_engine
from kvboost.cli.files import read_prompt
from kvboost.cli.flags import Given, Json, Model, with_flags
from kvboost.cli.terminal import print_json, printable
from kvboost.options import DEFAULT_MODEL, Generation, Options
from kvboost.results import GenerationResult


@with_flags(generation=Generation, options=Options)
def generate(
    generation: Given,
    options: Given,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    file: Annotated[Path | None, typer.Option(help="Read the prompt from this file.")] = None,
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
) -> None:
    """Continue a text, exactly as it is given. --adapter is a folder, or a name on the hub."""
    Generation.named(generation)
    text = read_prompt(prompt, file)

    with load_engine(model, options, generation.get("adapter")) as engine:
        if as_json:
            print_json(as_plain(engine.generate(text, **generation)))
            return
        for piece in engine.stream(text, **generation):
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print()


def as_plain(result: GenerationResult) -> dict[str, Any]:
    return {each.name: getattr(result, each.name) for each in fields(result)} | {
        "spans": [asdict(span) for span in result.spans],
        "first_token_logits": result.first_token_logits.tolist(),
    }
