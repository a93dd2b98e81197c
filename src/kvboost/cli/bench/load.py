"""`kvboost bench load`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from kvboost.cli.flags import SMALL_MODEL, Json, Model
from kvboost.cli.terminal import duration, print_json, print_table, progress_bar
from kvboost.errors import OptionError
from kvboost.options import GenerationMode, Options


def load(
    url: Annotated[str, typer.Argument(help="Such as http://127.0.0.1:8000/v1.")],
    model: Model = SMALL_MODEL,
    api_key: Annotated[str | None, typer.Option(help="Of the server.")] = None,
    clients: Annotated[int, typer.Option(min=1, max=1024, help="At once.")] = 8,
    requests: Annotated[int, typer.Option(min=1, max=100_000, help="In all.")] = 16,
    passages: Annotated[int, typer.Option(min=1, max=42, help="Passages in a prompt.")] = 11,
    reply_tokens: Annotated[int, typer.Option(min=1, help="At most.")] = 16,
    cache_mode: Annotated[GenerationMode | None, typer.Option(help="For KVBoost.")] = None,
    as_json: Json = False,
) -> None:
    """Send shuffled passages to an OpenAI-compatible server. --model also gives the tokenizer."""
    if not url.startswith(("http://", "https://")):
        raise OptionError("the URL must begin with http:// or https://")
    from kvboost.bench import prose
    from kvboost.bench.load import Client
    from kvboost.bench.load import load as loaded
    from kvboost.model import load_tokenizer

    body: dict[str, Any] = {"model": model, "max_tokens": reply_tokens}
    body |= {"cache_mode": cache_mode} if cache_mode else {}
    texts = prose.passages(load_tokenizer(model, Options.resolve({})), 2 * passages)
    with progress_bar() as report:
        found = loaded(Client(url.rstrip("/"), api_key, body), texts, clients, requests, report)
    if as_json:
        print_json(asdict(found))
        return
    row = {
        "requests/s": f"{found.requests_per_sec:.3f}",
        "median first token": duration(found.median_ttft_ms),
        "worst": duration(found.worst_ttft_ms),
        "prompt tokens": f"{found.prompt_tokens:,}",
        "cached": f"{found.cached_tokens:,}",
        "generated": f"{found.generated_tokens:,}",
    }
    print_table(f"{requests} requests from {clients} clients", list(row), [list(row.values())])
