"""`kvboost simulate`: estimates cache hit rates for some traffic, without running a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kvboost import checks
from kvboost.bench.simulate import traffic as traffics
from kvboost.bench.simulate.traffic import KINDS, MAX_REQUEST_TOKENS, TracedRequest
from kvboost.chat.prompts import PromptEncoder
from kvboost.cli.files import check_plot, locate_errors, read_text
from kvboost.cli.flags import Json
from kvboost.cli.terminal import format_setting, print_json, print_table, progress_bar
from kvboost.errors import OptionError, PromptError
from kvboost.options import Options
from kvboost.text.prompt_files import parse_prompts

EVICTION_POLICIES = ("auto", "lru", "frequency")  # `importance` needs real key tensors
CHUNK_STRATEGIES = ("fixed", "document", "adaptive")  # `semantic` needs real text
MAX_CACHE_TOKENS, SWEEP_SIZES = 200_000_000, 5


def simulate(
    file: Annotated[
        Path | None, typer.Argument(help="Trace or JSON Lines file of prompts to replay.")
    ] = None,
    traffic: Annotated[
        str | None,
        typer.Option(help=f"Synthetic traffic to replay instead of a file: {', '.join(KINDS)}."),
    ] = None,
    requests: Annotated[
        int, typer.Option(min=1, max=10**6, help="Number of requests of synthetic traffic.")
    ] = 2000,
    cache_tokens: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=MAX_CACHE_TOKENS,
            help="Cache size to simulate, in tokens. Repeatable. Default: five sizes.",
        ),
    ] = None,
    reply_tokens: Annotated[
        int,
        typer.Option(
            min=0, max=10**6, help="Output tokens per request, unless the trace gives them."
        ),
    ] = 64,
    eviction: Annotated[
        str, typer.Option(help=f"Eviction policy: {', '.join(EVICTION_POLICIES)}.")
    ] = "auto",
    chunk_size: Annotated[int, typer.Option(help="Tokens per chunk, the unit of eviction.")] = 128,
    chunk_strategy: Annotated[
        str, typer.Option(help=f"Where chunks end: {', '.join(CHUNK_STRATEGIES)}.")
    ] = "fixed",
    model: Annotated[
        str | None,
        typer.Option(
            envvar="KVBOOST_MODEL",
            help="Model whose tokenizer and KV size per token are used. Required for a file of "
            "prompts.",
        ),
    ] = None,
    replicas: Annotated[
        int,
        typer.Option(
            min=1,
            max=256,
            help="Number of replicas, each with its own cache. More than 1 compares routing "
            "policies.",
        ),
    ] = 1,
    plot: Annotated[
        Path | None, typer.Option(help="PNG file in which to plot hit rate against cache size.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate the cache hit rate at several cache sizes.

    It replays a file of prompts, synthetic traffic, or a trace with one request on each line, as in
    {"pieces": [[text id, tokens], ...], "output_tokens": 64}. No model weights are loaded.
    """
    options = Options(
        eviction=checks.checked("--eviction", eviction, checks.one_of(EVICTION_POLICIES)),
        chunk_size=chunk_size,
        chunk_strategy=checks.checked(
            "--chunk-strategy", chunk_strategy, checks.one_of(CHUNK_STRATEGIES)
        ),
    )
    if plot and replicas > 1:
        raise OptionError("--plot draws one cache, so leave out --replicas")
    if plot:
        check_plot(plot)
    if (file is None) == (traffic is None):
        raise OptionError("give either a file or --traffic")
    if file:
        trace = _read_traffic(file, model, reply_tokens)
    else:
        kind = checks.checked("--traffic", traffic, checks.one_of(KINDS))
        trace = list(traffics.synthetic(kind, requests, reply_tokens))

    from kvboost.bench.simulate.replay import simulate as replay

    setting: dict[str, Any] = {
        "traffic": file.name if file else traffic,
        "requests": len(trace),
        "prompt_tokens": sum(map(len, trace)),
        "eviction": eviction,
    }
    sizes = cache_tokens or _default_sizes(trace)
    if replicas > 1:
        _compare_routing(trace, sizes, options, setting | {"replicas": replicas}, as_json)
        return
    token_bytes = _bytes_per_token(model) if model else None
    with progress_bar() as report:
        outcomes = [replay(trace, size, options, report) for size in sizes]
    if as_json:
        first = asdict(outcomes[0])
        print_json(setting | first | {"bytes_per_token": token_bytes, "sizes": outcomes})
    else:
        _show(format_setting(setting), outcomes, token_bytes)
    if plot:
        from kvboost.bench.simulate.plot import plot as draw

        draw(outcomes, f"{setting['traffic']}, eviction {eviction}", plot)


def _compare_routing(
    trace: list[TracedRequest],
    sizes: list[int],
    options: Options,
    setting: dict[str, Any],
    as_json: bool,
) -> None:
    from kvboost.bench.simulate.routing import route

    with progress_bar() as report:
        outcomes = [x for n in sizes for x in route(trace, setting["replicas"], n, options, report)]
    if as_json:
        summary = {"found_ratio": next(x.found_ratio for x in outcomes if x.policy == "text")}
        print_json(setting | summary | {"policies": outcomes})
        return
    rows = [
        {
            "routing": outcome.policy,
            "cache tokens each": f"{outcome.cache_tokens:,}",
            "hit rate": f"{outcome.found_ratio:.1%}",
            "worth using": f"{outcome.used_ratio:.1%}",
            "max/mean requests": f"{outcome.most_requests:.2f}x",
            "max/mean tokens": f"{outcome.most_tokens:.2f}x",
        }
        for outcome in outcomes
    ]
    print_table(format_setting(setting), rows)


def _read_traffic(file: Path, model: str | None, reply_tokens: int) -> list[TracedRequest]:
    """Parse a trace, or tokenize a file of prompts, into the requests to replay."""
    text = read_text(file)
    if traffics.is_trace(text, str(file)):
        return traffics.parse_trace(text, str(file))
    prompts = parse_prompts(text, str(file))
    if not model:
        raise PromptError(f"{file} holds prompts, not a trace, so give --model for its tokenizer")
    from kvboost.model import load_tokenizer

    tokenizer, trace = load_tokenizer(model, Options.resolve({})), []
    encoder = PromptEncoder(tokenizer, 2**31, MAX_REQUEST_TOKENS)
    for place, prompt in prompts:
        with locate_errors(place):
            trace.append(TracedRequest(encoder.encode(prompt), reply_tokens))
    return trace


def _bytes_per_token(model: str) -> int:
    from kvboost.model import kv_bytes_per_token

    return kv_bytes_per_token(model, Options.resolve({}))


def _default_sizes(trace: list[TracedRequest]) -> list[int]:
    """Return rounded cache sizes, from twice the largest request up to all of the traffic."""
    sizes = [len(request) + request.output_tokens for request in trace]
    least, most = 2 * max(sizes), min(MAX_CACHE_TOKENS, max(2 * max(sizes), sum(sizes)))
    return sorted({int(float(f"{size:.1e}")) for size in np.geomspace(least, most, SWEEP_SIZES)})


def _show(title: str, outcomes: list[Any], token_bytes: int | None) -> None:
    rows = [
        {
            "cache tokens": f"{outcome.cache_tokens:,}",
            "memory": f"{outcome.cache_tokens * token_bytes / 1e9:,.2f} GB" if token_bytes else "",
            "hits anywhere": f"{outcome.found_ratio:.1%}",
            "worth using": f"{outcome.used_ratio:.1%}",
            "prefix caching": f"{outcome.prefix_ratio:.1%}",
            "rejected": str(outcome.refused or ""),
        }
        for outcome in outcomes
    ]
    print_table(title, rows)
