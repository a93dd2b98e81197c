"""`kvboost bench speculation`."""

from typing import Annotated

import typer

from kvboost import checks
from kvboost.cli.bench.streaming import TASKS, Many, NewTokens, Tokens
from kvboost.cli.engines import load_engine, refuse_lasting_tiers
from kvboost.cli.flags import SMALL_MODEL, Given, Json, Model, with_flags
from kvboost.cli.terminal import print_json, print_table, progress
from kvboost.options import Options


@with_flags(options=Options)
def speculation(
    options: Given,
    model: Model = SMALL_MODEL,
    task: Annotated[Many, typer.Option(help=f"Of: {', '.join(TASKS)}. Default: all.")] = None,
    tokens: Tokens = 250,
    new_tokens: NewTokens = 128,
    rounds: Annotated[int, typer.Option(min=1, help="Times to run each.")] = 3,
    as_json: Json = False,
) -> None:
    """Time decoding with speculation and without."""
    tasks = [checks.checked("--task", each, checks.one_of(TASKS)) for each in task or TASKS]
    refuse_lasting_tiers(options)
    with load_engine(model, options) as engine, progress() as report:
        from kvboost.bench.speculation import gains

        found = gains(engine, tasks, (tokens, new_tokens), rounds, report)
    if as_json:
        print_json({"model": model, "rounds": rounds, "gains": found})
        return
    rows = [
        [
            *(each.task, f"{each.tokens_per_sec_off:.1f}", f"{each.tokens_per_sec_on:.1f}"),
            *(f"{each.speedup:.2f}x", f"{each.accepted} of {each.guessed}"),
            "yes" if each.same_tokens else "no",
        ]
        for each in found
    ]
    print_table(model, ["task", "tokens/s off", "on", "speed-up", "accepted", "same"], rows)
