"""`kvboost bench speculation`: measures the gain from speculative decoding."""

from typing import Annotated

import typer

from kvboost import checks
from kvboost.bench.decode_tasks import TASKS
from kvboost.cli.bench.streaming import NewTokens, Tokens
from kvboost.cli.engines import load_engine, reject_persistent_tiers
from kvboost.cli.flags import SMALL_MODEL, FlagValues, Json, Model, Repeated, with_flags
from kvboost.cli.terminal import print_json, print_table, progress
from kvboost.options import Options


@with_flags(options=Options)
def speculation(
    options: FlagValues,
    model: Model = SMALL_MODEL,
    task: Annotated[
        Repeated, typer.Option(help=f"Task to run: {', '.join(TASKS)}. Repeatable. Default: all.")
    ] = None,
    tokens: Tokens = 250,
    new_tokens: NewTokens = 128,
    rounds: Annotated[int, typer.Option(min=1, help="Number of times to run each task.")] = 3,
    as_json: Json = False,
) -> None:
    """Measure decode speed with and without speculative decoding."""
    tasks = [checks.checked("--task", name, checks.one_of(TASKS)) for name in task or TASKS]
    reject_persistent_tiers(options)
    with load_engine(model, options) as engine, progress() as report:
        from kvboost.bench.speculation import gains

        results = gains(engine, tasks, (tokens, new_tokens), rounds, report)
    if as_json:
        print_json({"model": model, "rounds": rounds, "gains": results})
        return
    rows = [
        {
            "task": result.task,
            "tokens/s off": f"{result.tokens_per_sec_off:.1f}",
            "tokens/s on": f"{result.tokens_per_sec_on:.1f}",
            "speed-up": f"{result.speedup:.2f}x",
            "drafts accepted": f"{result.accepted} of {result.guessed}",
            "same output": "yes" if result.same_tokens else "no",
        }
        for result in results
    ]
    print_table(model, rows)
