"""`kvboost generate`: completes one prompt."""

import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from kvboost.cli.engines import load_engine
from kvboost.cli.files import read_prompt
from kvboost.cli.flags import FlagValues, Json, Model, with_flags
from kvboost.cli.terminal import print_json, printable
from kvboost.options import DEFAULT_MODEL, Generation, Options
from kvboost.results import GenerationResult


@with_flags(generation=Generation, options=Options)
def generate(
    generation: FlagValues,
    options: FlagValues,
    prompt: Annotated[
        str | None, typer.Argument(help="Prompt to complete. Default: standard input.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="Read the prompt from this file.")] = None,
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
) -> None:
    """Generate a completion for one prompt.

    The prompt is used as given, without a chat template. --adapter takes a folder or a Hugging Face
    Hub id.
    """
    Generation.named(generation)
    text = read_prompt(prompt, file)

    with load_engine(model, options, generation.get("adapter")) as engine:
        if as_json:
            print_json(result_to_dict(engine.generate(text, **generation)))
            return
        for delta in engine.stream(text, **generation):
            print(printable(delta) if sys.stdout.isatty() else delta, end="", flush=True)
        print()


def result_to_dict(result: GenerationResult) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in fields(result)} | {
        "spans": [asdict(span) for span in result.spans],
        "first_token_logits": result.first_token_logits.tolist(),
    }
