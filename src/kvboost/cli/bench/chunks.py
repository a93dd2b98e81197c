"""`kvboost bench chunks`."""

from typing import Annotated

import typer

from kvboost.cli.engines import refuse_lasting_tiers
from kvboost.cli.flags import SMALL_MODEL, Json, Model
from kvboost.cli.terminal import listed, print_json, print_table, progress
from kvboost.options import Options


def chunks(
    model: Model = SMALL_MODEL,
    requests: Annotated[int, typer.Option(min=1, help="For each kind of traffic.")] = 400,
    cache_tokens: Annotated[int, typer.Option(min=2000, help="The size of the pool.")] = 6000,
    as_json: Json = False,
) -> None:
    """Compare the chunk strategies on hit rate and memory. Only the model's tokenizer is used."""
    refuse_lasting_tiers({})
    from kvboost.bench.chunking import compare
    from kvboost.model import load_tokenizer

    with progress() as report:
        outcomes = compare(
            load_tokenizer(model, Options.resolve({})), requests, cache_tokens, report
        )
    setting = {"model": model, "requests": requests, "cache_tokens": cache_tokens}
    if as_json:
        print_json(setting | {"outcomes": outcomes})
        return
    columns = ["traffic", "strategy", "found", "exact", "chunks", "pool used", "stored per slot"]
    rows = []
    for each in outcomes:
        found = f"{each.found:.1%}", f"{each.exact:.1%}"
        held = f"{each.chunks:.0f}", f"{each.pool_used:.0%}", f"{each.stored_per_slot:.2f}"
        rows.append([each.traffic, each.strategy, *found, *held])
    print_table(listed(setting), columns, rows)
