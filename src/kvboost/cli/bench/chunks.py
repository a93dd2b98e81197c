"""`kvboost bench chunks`: compares the chunk strategies."""

from typing import Annotated

import typer

from kvboost.cli.engines import reject_persistent_tiers
from kvboost.cli.flags import SMALL_MODEL, Json, Model
from kvboost.cli.terminal import format_setting, print_json, print_table, progress
from kvboost.options import Options


def chunks(
    model: Model = SMALL_MODEL,
    requests: Annotated[
        int, typer.Option(min=1, help="Number of requests for each kind of traffic.")
    ] = 400,
    cache_tokens: Annotated[
        int, typer.Option(min=2000, help="Size of the KV pool, in tokens.")
    ] = 6000,
    as_json: Json = False,
) -> None:
    """Compare chunk strategies on hit rate and memory.

    Only the model's tokenizer is loaded.
    """
    reject_persistent_tiers({})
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
    rows = [
        {
            "traffic": outcome.traffic,
            "strategy": outcome.strategy,
            "hit rate": f"{outcome.found:.1%}",
            "exact": f"{outcome.exact:.1%}",
            "chunks": f"{outcome.chunks:.0f}",
            "pool used": f"{outcome.pool_used:.0%}",
            "stored per slot": f"{outcome.stored_per_slot:.2f}",
        }
        for outcome in outcomes
    ]
    print_table(format_setting(setting), rows)
