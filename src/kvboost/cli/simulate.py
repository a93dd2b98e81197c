"""`kvboost simulate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kvboost import checks
from kvboost.bench.simulate import traffic as traffics
from kvboost.bench.simulate.traffic import KINDS, MOST_TOKENS, Visit
from kvboost.chat.prompts import PromptEncoder
from kvboost.cli.files import blamed_on, check_plot, read_text
from kvboost.cli.flags import Json
from kvboost.cli.terminal import listed, print_json, print_table, progress_bar
from kvboost.errors import OptionError, PromptError
from kvboost.options import Options
from kvboost.text.prompt_files import parse_prompts

POLICIES = ("auto", "lru", "frequency")  # `importance` needs real keys
CUTS = ("fixed", "document", "adaptive")  # `semantic` needs real text
LARGEST_CACHE, SWEEP = 200_000_000, 5


def simulate(
    file: Annotated[Path | None, typer.Argument(help="A trace, or a file of prompts.")] = None,
    traffic: Annotated[str | None, typer.Option(help=f"Or made up: {', '.join(KINDS)}.")] = None,
    requests: Annotated[int, typer.Option(min=1, max=10**6, help="Of made-up traffic.")] = 2000,
    cache_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, max=LARGEST_CACHE, help="Repeats. Default: five sizes."),
    ] = None,
    reply_tokens: Annotated[
        int, typer.Option(min=0, max=10**6, help="Of each reply, unless a trace says.")
    ] = 64,
    eviction: Annotated[str, typer.Option(help=f"Of: {', '.join(POLICIES)}.")] = "auto",
    chunk_size: int = 128,
    chunk_strategy: Annotated[str, typer.Option(help=f"Of: {', '.join(CUTS)}.")] = "fixed",
    model: Annotated[
        str | None,
        typer.Option(
            envvar="KVBOOST_MODEL", help="For its tokenizer and a token's size in memory."
        ),
    ] = None,
    replicas: Annotated[
        int,
        typer.Option(min=1, max=256, help="Above 1, compare ways of routing to so many caches."),
    ] = 1,
    plot: Annotated[Path | None, typer.Option(help="Draw hit rate against size, as PNG.")] = None,
    as_json: Json = False,
) -> None:
    """Say how much of some traffic a cache would find, by its size. No weights are loaded."""
    options = Options(
        eviction=checks.checked("--eviction", eviction, checks.one_of(POLICIES)),
        chunk_size=chunk_size,
        chunk_strategy=checks.checked("--chunk-strategy", chunk_strategy, checks.one_of(CUTS)),
    )
    if plot and replicas > 1:
        raise OptionError("--plot draws one cache, so leave out --replicas")
    if plot:
        check_plot(plot)
    if (file is None) == (traffic is None):
        raise OptionError("give either a file or --traffic")
    if file:
        visits = _read(file, model, reply_tokens)
    else:
        kind = checks.checked("--traffic", traffic, checks.one_of(KINDS))
        visits = list(traffics.synthetic(kind, requests, reply_tokens))

    from kvboost.bench.simulate.replay import simulate as replayed
    from kvboost.model import kv_bytes_per_token

    setting: dict[str, Any] = {
        "traffic": file.name if file else traffic,
        "requests": len(visits),
        "prompt_tokens": sum(map(len, visits)),
        "eviction": eviction,
    }
    sizes = cache_tokens or _sizes(visits)
    if replicas > 1:
        _compare_routing(visits, sizes, options, setting | {"replicas": replicas}, as_json)
        return
    token_bytes = kv_bytes_per_token(model, Options.resolve({})) if model else None
    with progress_bar() as report:
        outcomes = [replayed(visits, size, options, report) for size in sizes]
    if as_json:
        first = asdict(outcomes[0])
        print_json(setting | first | {"bytes_per_token": token_bytes, "sizes": outcomes})
    else:
        _show(listed(setting), outcomes, token_bytes)
    if plot:
        from kvboost.bench.simulate.plot import plot as draw

        draw(outcomes, f"{setting['traffic']}, eviction {eviction}", plot)


def _compare_routing(
    visits: list[Visit], sizes: list[int], options: Options, setting: dict[str, Any], as_json: bool
) -> None:
    from kvboost.bench.simulate.routes import route

    with progress_bar() as report:
        found = [x for n in sizes for x in route(visits, setting["replicas"], n, options, report)]
    if as_json:
        own = {"found_ratio": next(x.found_ratio for x in found if x.policy == "text")}
        print_json(setting | own | {"policies": found})
        return
    rows = [
        [
            *(each.policy, f"{each.cache_tokens:,}", f"{each.found_ratio:.1%}"),
            *(f"{each.used_ratio:.1%}", f"{each.most_requests:.2f}x", f"{each.most_tokens:.2f}x"),
        ]
        for each in found
    ]
    columns = ["routing", "tokens each", "found", "worth using", "most requests", "most tokens"]
    print_table(listed(setting), columns, rows)


def _read(file: Path, model: str | None, reply_tokens: int) -> list[Visit]:
    text = read_text(file)
    if traffics.is_trace(text, str(file)):
        return traffics.parse_trace(text, str(file))
    prompts = parse_prompts(text, str(file))
    if not model:
        raise PromptError(f"{file} holds prompts, not a trace, so give --model for its tokenizer")
    from kvboost.model import load_tokenizer

    tokenizer, visits = load_tokenizer(model, Options.resolve({})), []
    encoder = PromptEncoder(tokenizer, 2**31, MOST_TOKENS)
    for place, prompt in prompts:
        with blamed_on(place):
            visits.append(Visit(encoder.encode(prompt), reply_tokens))
    return visits


def _sizes(visits: list[Visit]) -> list[int]:
    """From room for the largest request twice, to room for everything, in round numbers."""
    sizes = [len(visit) + visit.reply_tokens for visit in visits]
    least, most = 2 * max(sizes), min(LARGEST_CACHE, max(2 * max(sizes), sum(sizes)))
    return sorted({int(float(f"{size:.1e}")) for size in np.geomspace(least, most, SWEEP)})


def _show(title: str, outcomes: list[Any], token_bytes: int | None) -> None:
    rows = [
        {
            "cache tokens": f"{each.cache_tokens:,}",
            "memory": f"{each.cache_tokens * token_bytes / 1e9:,.2f} GB" if token_bytes else "",
            "any position": f"{each.found_ratio:.1%}",
            "worth using": f"{each.used_ratio:.1%}",
            "prefix only": f"{each.prefix_ratio:.1%}",
            "refused": str(each.refused or ""),
        }
        for each in outcomes
    ]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    print_table(title, columns, [[row[name] for name in columns] for row in rows])
