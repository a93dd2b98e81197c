"""`kvboost calibrate`: learns a calibration from a sample of a deployment's prompts."""

from pathlib import Path
from typing import Annotated

import typer

from kvboost.cli.corpus import Warm, read_corpus, tokenized
from kvboost.cli.engines import load_for_training
from kvboost.cli.files import locate_errors, read_prompts
from kvboost.cli.flags import FlagValues, Json, Model, PromptFile, with_flags
from kvboost.cli.terminal import one_line, out, print_json, progress_bar
from kvboost.errors import OptionError
from kvboost.option_fields import variable_of
from kvboost.options import DEFAULT_MODEL, Generation, Options

RECOMPUTE_RATIO = 0.06
UNSUPPORTED = "calibration", "weight_budget", "disk_cache_dir", "remote_cache"


@with_flags(options=Options)
def calibrate(
    options: FlagValues,
    file: PromptFile,
    output: Annotated[Path, typer.Option(help="File to write the calibration to.")],
    warm: Warm = None,
    max_new_tokens: Annotated[
        int, typer.Option(help="Number of output tokens to learn from for each prompt.")
    ] = 24,
    epochs: Annotated[int, typer.Option(min=1, help="Number of passes over the prompts.")] = 2,
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
) -> None:
    """Train a calibration for moved text on your prompts.

    A calibration is a small correction to the model, with which a lower --recompute-ratio gives the
    same quality. It is trained for a ratio of 0.06 unless you give another.

    The last fifth of the prompts is held out. If the calibration does not help on those, no file is
    written, and the command exits with status 1. To resume an interrupted run, repeat the command.
    """
    generation = Generation.named({"max_new_tokens": max_new_tokens})
    options = {"recompute_ratio": RECOMPUTE_RATIO} | Options.with_environment(options)
    resolved = Options.named(options)
    for name in UNSUPPORTED + ("tensor_parallel",) * (resolved.tensor_parallel > 1):
        if getattr(resolved, name):
            flag, variable = f"--{name.replace('_', '-')}", variable_of(name)
            raise OptionError(f"calibrate cannot run with {flag}: drop it, and unset {variable}")
    if not output.parent.is_dir() or output.is_dir():
        raise OptionError(f"--output needs a file in a folder that exists: {output}")
    located, texts = read_prompts(file), read_corpus(warm)

    engine, loaded = load_for_training(model, options)
    from kvboost.calibration.run import calibrate as run

    with engine, progress_bar() as report:
        for location, prompt in located:
            with locate_errors(location):  # validate every prompt before the long run
                engine.explain(prompt, max_new_tokens)
        prompts, corpus = [prompt for _, prompt in located], tokenized(engine, texts)
        try:
            outcome = run(loaded, engine, prompts, corpus, generation, epochs, output, report)
        except OSError as error:
            raise OptionError(f"cannot write beside {output}: {error.strerror}") from None
    if as_json:
        print_json(outcome)
    else:
        out.print(
            f"Trained on {outcome.trained_on} prompts that used moved text. On {outcome.held_out} "
            f"held-out ones, KL over the reply is {outcome.divergence_without:.4f} without the "
            f"calibration and {outcome.divergence_with:.4f} with it."
        )
        flags = f"--calibration {output} --recompute-ratio {outcome.recompute_ratio:g}"
        verdict = (
            "It did not clearly help, so no file was written or replaced. A gain must be well "
            "above the noise of the held-out prompts, so more prompts may show one."
        )
        out.print(one_line(f"Use it with: {flags}") if outcome.helped else verdict, soft_wrap=True)
    raise typer.Exit(0 if outcome.helped else 1)
