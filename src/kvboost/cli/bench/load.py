"""`kvboost bench load`: load-tests a running server."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from kvboost.cli.flags import SMALL_MODEL, Json, Model
from kvboost.cli.terminal import duration, print_json, print_table, progress_bar
from kvboost.errors import OptionError
from kvboost.options import GenerationMode, Options


def load(
    url: Annotated[
        str, typer.Argument(help="Base URL of the server, such as http://127.0.0.1:8000/v1.")
    ],
    model: Model = SMALL_MODEL,
    api_key: Annotated[str | None, typer.Option(help="API key to send to the server.")] = None,
    clients: Annotated[
        int, typer.Option(min=1, max=1024, help="Number of concurrent clients.")
    ] = 8,
    requests: Annotated[
        int, typer.Option(min=1, max=100_000, help="Total number of requests.")
    ] = 16,
    passages: Annotated[
        int, typer.Option(min=1, max=42, help="Number of passages in each prompt.")
    ] = 11,
    reply_tokens: Annotated[
        int, typer.Option(min=1, help="Maximum number of output tokens per request.")
    ] = 16,
    cache_mode: Annotated[
        GenerationMode | None,
        typer.Option(help="Cache mode to send with each request, for a KVBoost server."),
    ] = None,
    as_json: Json = False,
    careless_key: Annotated[
        str | None,
        typer.Option(
            help="A second API key of your server, for a test of isolation instead. This key sends "
            "huge, abandoned and unread requests, while /health and short requests with --api-key "
            "are timed."
        ),
    ] = None,
) -> None:
    """Load-test an OpenAI-compatible server.

    The prompts are shared passages in shuffled order. --model is sent as the model name, and also
    selects the tokenizer.
    """
    if not url.startswith(("http://", "https://")):
        raise OptionError("the URL must begin with http:// or https://")
    if careless_key:
        if api_key in (None, careless_key):
            raise OptionError("--careless-key needs a different --api-key")
        _show_isolation(url.rstrip("/"), api_key or "", careless_key, model, requests, as_json)
        return
    from kvboost.bench import prose
    from kvboost.bench.load import Client
    from kvboost.bench.load import load as run_load
    from kvboost.model import load_tokenizer

    body: dict[str, Any] = {"model": model, "max_tokens": reply_tokens}
    body |= {"cache_mode": cache_mode} if cache_mode else {}
    texts = prose.passages(load_tokenizer(model, Options.resolve({})), 2 * passages)
    with progress_bar() as report:
        result = run_load(Client(url.rstrip("/"), api_key, body), texts, clients, requests, report)
    if as_json:
        print_json(asdict(result))
        return
    row = {
        "requests/s": f"{result.requests_per_sec:.3f}",
        "median TTFT": duration(result.median_ttft_ms),
        "max TTFT": duration(result.worst_ttft_ms),
        "prompt tokens": f"{result.prompt_tokens:,}",
        "cached": f"{result.cached_tokens:,}",
        "generated": f"{result.generated_tokens:,}",
    }
    print_table(f"{requests} requests from {clients} clients", [row])


def _show_isolation(
    url: str, key: str, careless_key: str, model: str, requests: int, as_json: bool
) -> None:
    from kvboost.bench.isolation import isolation

    with progress_bar() as report:
        outcomes = isolation(url, key, careless_key, model, requests, report)
    if as_json:
        print_json(outcomes)
        return
    rows = [
        {
            "the other key sends": outcome.load,
            "its statuses": " ".join(outcome.statuses),
            "alone": duration(outcome.alone_ms),
            "median": f"{outcome.median_ratio:.1f}x",
            "worst": f"{outcome.worst_ratio:.1f}x",
            "worst /health": duration(outcome.worst_health_ms),
        }
        for outcome in outcomes
    ]
    print_table("A short request's time, alone and beside another key's load", rows)
