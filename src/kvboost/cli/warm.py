"""`kvboost warm`: prefills files into the persistent tiers."""

from pathlib import Path
from typing import Annotated

import typer

from kvboost import checks
from kvboost.cli.corpus import parts_of, text_files
from kvboost.cli.engines import load_engine
from kvboost.cli.files import read_text
from kvboost.cli.flags import FlagValues, Json, Model, with_flags
from kvboost.cli.terminal import err, out, print_json, progress_bar
from kvboost.errors import OptionError, PromptError
from kvboost.options import DEFAULT_MODEL, Options
from kvboost.server.settings import check_key, salt_within, tenant_of


@with_flags(options=Options)
def warm(
    options: FlagValues,
    paths: Annotated[
        list[Path], typer.Argument(help="Text files, or folders of them, to prefill.")
    ],
    pattern: Annotated[
        str, typer.Option(help="Glob pattern that the names of files in a folder must match.")
    ] = "*",
    ttl: Annotated[
        float | None, typer.Option(help="Seconds after which the cached text expires.")
    ] = None,
    cache_salt: Annotated[
        str | None, typer.Option(help="Cache salt of the namespace to store the KV in.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            envvar="KVBOOST_API_KEYS",
            help="Server API key whose clients should get the cached text. Repeatable.",
        ),
    ] = None,
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
    passages: Annotated[
        bool,
        typer.Option(
            "--passages",
            help="The files are passages that will appear inside prompts. Each is prefilled after "
            "a neutral lead-in, which halves the repair that it needs.",
        ),
    ] = False,
    shared: Annotated[
        bool,
        typer.Option(
            "--shared", help="Let every API key and cache salt reuse the text, from one copy."
        ),
    ] = False,
) -> None:
    """Prefill files into the disk or remote cache.

    Exits with status 1 if they were not all stored.
    """
    resolved = Options.resolve(options)
    if not resolved.disk_cache_dir and not resolved.remote_cache:
        raise OptionError("warm needs a persistent cache: give --disk-cache-dir or --remote-cache")
    if ttl is not None:
        checks.checked("--ttl", ttl, checks.seconds)
    for key in api_key or ():
        check_key(key)
    if shared and cache_salt is not None:
        raise OptionError("--shared text belongs to no namespace, so it takes no --cache-salt")
    keys = () if shared else dict.fromkeys(api_key or ())
    tenants: list[str | None] = [*map(tenant_of, keys)]
    salts = [salt_within(tenant, cache_salt) for tenant in tenants or [None]]
    files = list(dict.fromkeys(text_files(paths, pattern)))
    if not files:
        raise PromptError(
            "there is no text to prefill: no text file matches the paths and --pattern"
        )

    tokens = chunks = 0
    with load_engine(model, options) as engine, progress_bar() as report:
        for number, file in enumerate(files):
            parts = parts_of(engine, read_text(file), passages)
            for done, part in enumerate(parts):
                report(str(file), (number + done / len(parts)) / len(files))
                for salt in salts:  # API keys share no KV, so each needs its own prefill
                    chunks += engine.warm(
                        part, ttl=ttl, cache_salt=salt, passage=passages, shared=shared
                    )
                    engine.flush()
                    tokens += len(part)
        stats = engine.cache_stats()
    tiers = {name: tier for name, tier in stats["tiers"].items() if name != "host"}
    if as_json:
        print_json(
            {
                "files": len(files),
                "keys": len(tenants),
                "tokens": tokens,
                "new_chunks": chunks,
                "tiers": tiers,
            }
        )
    else:
        out.print(f"files {len(files):,}, tokens {tokens:,}, new chunks {chunks:,}")
        for name, tier in tiers.items():
            out.print(f"The {name} cache holds {tier['tokens']:,} tokens of this model.")
        if shared:
            out.print("Every API key and cache salt may reuse this text.")
        elif tenants:
            out.print(f"The text was prefilled once for each API key ({len(tenants)} given).")
        else:
            out.print(
                "Clients that use an API key get this text only with --shared, or if --api-key "
                "names their key."
            )
    num_configured = bool(resolved.disk_cache_dir) + bool(resolved.remote_cache)
    if len(tiers) < num_configured or any(
        tier["failures"] or (tier["displaced"] and tier["tokens"] < tokens)
        for tier in tiers.values()
    ):
        err.print("Not all text was stored: a tier failed, or is too small and dropped chunks.")
        raise typer.Exit(1)
