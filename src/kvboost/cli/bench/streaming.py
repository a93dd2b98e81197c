"""`kvboost bench streaming`: measures weight and KV offloading."""

from importlib.util import find_spec
from typing import Annotated

import typer

from kvboost import checks
from kvboost.bench.decode_tasks import TASKS, task_prompt
from kvboost.cli.engines import reject_persistent_tiers
from kvboost.cli.flags import SMALL_MODEL, FlagValues, Json, Model, Repeated, with_flags
from kvboost.cli.terminal import duration, print_json, print_table, progress
from kvboost.errors import OptionError
from kvboost.options import Options

PEERS = "resident", "accelerate", "none"

Tokens = Annotated[
    int, typer.Option(min=1, max=16_000, help="Approximate number of prompt tokens.")
]
NewTokens = Annotated[int, typer.Option(min=2, help="Number of output tokens.")]


@with_flags(options=Options)
def streaming(
    options: FlagValues,
    model: Model = SMALL_MODEL,
    task: Annotated[str, typer.Option(help=f"Task to run: {', '.join(TASKS)}.")] = "explain",
    tokens: Tokens = 500,
    new_tokens: NewTokens = 32,
    peer: Annotated[
        Repeated,
        typer.Option(
            help="Baseline to compare with: resident (no offloading), accelerate or none. "
            "Repeatable. Default: resident."
        ),
    ] = None,
    cold: Annotated[
        bool,
        typer.Option(
            "--cold",
            help="Drop the weights from the page cache after each token, so that they are read "
            "from disk.",
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure memory and speed with weights or KV offloaded.

    It needs --weight-budget or --kv-budget.
    """
    resolved, task = Options.resolve(options), checks.checked("--task", task, checks.one_of(TASKS))
    peers = [checks.checked("--peer", name, checks.one_of(PEERS)) for name in peer or PEERS[:1]]
    reject_persistent_tiers(options)
    if not resolved.weight_budget and not resolved.kv_budget:
        raise OptionError("give --weight-budget or --kv-budget")
    if "accelerate" in peers and not (resolved.weight_budget and find_spec("accelerate")):
        raise OptionError("--peer accelerate needs --weight-budget, and `pip install accelerate`")
    from kvboost.bench.streaming import Scenario, outcomes
    from kvboost.model import load_tokenizer

    prompt = task_prompt(task, load_tokenizer(model, resolved), tokens)
    with progress() as report:
        results = list(outcomes(Scenario(model, prompt, new_tokens, cold), options, peers, report))
    if as_json:
        print_json({"model": model, "prompt_tokens": len(prompt), "outcomes": results})
        return
    rows = [
        {
            "setting": result.setting,
            "resident layers": str(result.resident_layers),
            "streamed layers": str(result.streamed_layers),
            "load": duration(1000 * result.load_seconds),
            "TTFT": duration(1000 * result.first_token_seconds),
            "tokens/s": f"{result.tokens_per_sec:.2f}",
            "peak memory": f"{result.peak_mb:,.0f} MB",
            "same output": "yes" if result.token_ids == results[0].token_ids else "no",
        }
        for result in results
    ]
    print_table(f"{model}, {len(prompt):,} tokens", rows)
