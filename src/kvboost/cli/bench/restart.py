"""`kvboost bench restart`: measures TTFT after a restart, from the persistent tiers."""

from pathlib import Path
from typing import Annotated

import typer

from kvboost.cli.flags import SMALL_MODEL, FlagValues, Json, Model, with_flags
from kvboost.cli.terminal import duration, print_json, print_table, progress
from kvboost.errors import OptionError
from kvboost.options import Options


@with_flags(options=Options)
def restart(
    options: FlagValues,
    model: Model = SMALL_MODEL,
    rounds: Annotated[
        int, typer.Option(min=1, help="Number of new processes to time for each result.")
    ] = 3,
    passages: Annotated[
        int, typer.Option(min=1, max=42, help="Number of passages in each prompt.")
    ] = 11,
    as_json: Json = False,
) -> None:
    """Measure TTFT after a restart, with KV loaded from disk.

    The remote tier is measured too if --remote-cache is given.
    """
    if (folder := Options.resolve(options).disk_cache_dir) and not Path(folder).is_dir():
        raise OptionError(f"there is no folder {folder}")
    from kvboost.bench.restart import restarts

    with progress() as report:
        outcomes = restarts(model, options, passages, rounds, report)
    if as_json:
        print_json({"model": model, "rounds": rounds, "outcomes": outcomes})
        return
    rows = [
        {
            "workload": outcome.workload,
            "tier": outcome.tier,
            "tokens": f"{outcome.prompt_tokens:,}",
            "reused": f"{outcome.reused:.0%}",
            "TTFT": duration(outcome.ttft_ms),
            "speed-up": f"{outcome.speedup:.1f}x",
            "same logits": "yes" if outcome.same_logits else "no",
        }
        for outcome in outcomes
    ]
    print_table(model, rows)
