"""`kvboost bench restart`."""

from pathlib import Path
from typing import Annotated

import typer

from kvboost.cli.flags import SMALL_MODEL, Given, Json, Model, with_flags
from kvboost.cli.terminal import duration, print_json, print_table, progress
from kvboost.errors import OptionError
from kvboost.options import Options


@with_flags(options=Options)
def restart(
    options: Given,
    model: Model = SMALL_MODEL,
    rounds: Annotated[int, typer.Option(min=1, help="New processes for each figure.")] = 3,
    passages: Annotated[int, typer.Option(min=1, max=42, help="Passages in a prompt.")] = 11,
    as_json: Json = False,
) -> None:
    """Time a new process's first token from disk, and from --remote-cache if that is given."""
    if (folder := Options.resolve(options).disk_cache_dir) and not Path(folder).is_dir():
        raise OptionError(f"there is no folder {folder}")
    from kvboost.bench.restart import restarts

    with progress() as report:
        outcomes = restarts(model, options, passages, rounds, report)
    if as_json:
        print_json({"model": model, "rounds": rounds, "outcomes": outcomes})
        return
    rows = [
        [
            *(each.workload, each.tier, f"{each.prompt_tokens:,}", f"{each.reused:.0%}"),
            *(duration(each.ttft_ms), f"{each.speedup:.1f}x", "yes" if each.same_logits else "no"),
        ]
        for each in outcomes
    ]
    columns = ["workload", "from", "tokens", "reused", "first token", "over cold", "same logits"]
    print_table(model, columns, rows)
