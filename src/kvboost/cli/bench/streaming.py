"""`kvboost bench streaming`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from kvboost import checks
from kvboost.cli.engines import refuse_lasting_tiers
from kvboost.cli.flags import SMALL_MODEL, Given, Json, Model, with_flags
from kvboost.cli.terminal import duration, print_json, print_table, progress
from kvboost.errors import OptionError
from kvboost.options import Options

TASKS = "quote", "edit", "explain", "story"
PEERS = "resident", "accelerate", "none"

Many = list[str] | None
Tokens = Annotated[int, typer.Option(min=1, max=16_000, help="In the prompt, roughly.")]
NewTokens = Annotated[int, typer.Option(min=2, help="In the reply.")]


@with_flags(options=Options)
def streaming(
    options: Given,
    model: Model = SMALL_MODEL,
    task: Annotated[str, typer.Option(help=f"One of: {', '.join(TASKS)}.")] = "explain",
    tokens: Tokens = 500,
    new_tokens: NewTokens = 32,
    peer: Annotated[Many, typer.Option(help=f"Of: {', '.join(PEERS)}. Default: the first.")] = None,
    cold: Annotated[bool, typer.Option("--cold", help="Read the disk, not its cache.")] = False,
    as_json: Json = False,
) -> None:
    """Measure memory and speed under --weight-budget or --kv-budget."""
    resolved, task = Options.resolve(options), checks.checked("--task", task, checks.one_of(TASKS))
    peers = [checks.checked("--peer", each, checks.one_of(PEERS)) for each in peer or PEERS[:1]]
    refuse_lasting_tiers(options)
    if not resolved.weight_budget and not resolved.kv_budget:
        raise OptionError("give --weight-budget or --kv-budget")
    if "accelerate" in peers and not (resolved.weight_budget and find_spec("accelerate")):
        raise OptionError("--peer accelerate needs --weight-budget, and `pip install accelerate`")
    from kvboost.bench.guessable import request_for
    from kvboost.bench.streaming import ScoringPass, outcomes
    from kvboost.model import load_tokenizer

    prompt = request_for(task, load_tokenizer(model, resolved), tokens)
    with progress() as report:
        found = list(outcomes(ScoringPass(model, prompt, new_tokens, cold), options, peers, report))
    if as_json:
        print_json({"model": model, "prompt_tokens": len(prompt), "outcomes": found})
        return
    rows = [
        [
            *(each.setting, str(each.resident_layers), str(each.streamed_layers)),
            *(duration(1000 * each.load_seconds), duration(1000 * each.first_token_seconds)),
            *(f"{each.tokens_per_sec:.2f}", f"{each.peak_mb:,.0f} MB"),
            "yes" if each.token_ids == found[0].token_ids else "no",
        ]
        for each in found
    ]
    columns = ["setting", "resident", "streamed", "load", "first token", "tokens/s", "peak", "same"]
    print_table(f"{model}, {len(prompt):,} tokens", columns, rows)
