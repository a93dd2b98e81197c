"""`kvboost warm`."""

# ruff: noqa: PTH112, PTH113  (unlike those of `Path`, these tests raise nothing for a bad name)

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvboost import checks
from kvboost.cli.engines import load_engine
from kvboost.cli.files import read_text
from kvboost.cli.flags import FlagValues, Json, Model, with_flags
from kvboost.cli.terminal import err, out, print_json, printable, progress_bar
from kvboost.errors import OptionError, PromptError
from kvboost.options import DEFAULT_MODEL, Options
from kvboost.server.settings import check_key, salt_within, tenant_of

if TYPE_CHECKING:
    from kvboost.api import KVBoost


@with_flags(options=Options)
def warm(
    options: FlagValues,
    paths: Annotated[list[Path], typer.Argument(help="Text files, and folders of them.")],
    pattern: Annotated[str, typer.Option(help="Of the files' names in a folder.")] = "*",
    ttl: Annotated[float | None, typer.Option(help="Drop the text after so many seconds.")] = None,
    cache_salt: Annotated[str | None, typer.Option(help="The namespace to store it in.")] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            envvar="KVBOOST_API_KEYS", help="For a server's clients of this key. Repeats."
        ),
    ] = None,
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
) -> None:
    """Read files into the disk or the remote cache. Exits with 1 if they were not all stored."""
    resolved = Options.resolve(options)
    if not resolved.disk_cache_dir and not resolved.remote_cache:
        raise OptionError(
            "nothing would outlast this command: give --disk-cache-dir or --remote-cache"
        )
    if ttl is not None:
        checks.checked("--ttl", ttl, checks.seconds)
    for key in api_key or ():
        check_key(key)
    tenants: list[str | None] = [*map(tenant_of, dict.fromkeys(api_key or ()))]
    salts = [salt_within(tenant, cache_salt) for tenant in tenants or [None]]
    files = list(dict.fromkeys(_text_files(paths, pattern)))
    if not files:
        raise PromptError("there is no text to read")

    tokens = chunks = 0
    with load_engine(model, options) as engine, progress_bar() as report:
        for number, file in enumerate(files):
            parts = _parts(engine, read_text(file))
            for done, part in enumerate(parts):
                report(str(file), (number + done / len(parts)) / len(files))
                for salt in salts:  # keys share nothing, so each has the text read for it
                    chunks += engine.warm(part, ttl=ttl, cache_salt=salt)
                    engine.flush()
                    tokens += len(part)
        stats = engine.cache_stats()
    tiers = {name: own for name, own in stats["tiers"].items() if name != "host"}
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
        for name, own in tiers.items():
            out.print(f"The {name} cache holds {own['tokens']:,} tokens of this model.")
        if tenants:
            out.print(f"It was read once for each of the server's keys ({len(tenants)} given).")
        else:
            out.print("A server's clients that have a key find it only if --api-key names that.")
    wanted = bool(resolved.disk_cache_dir) + bool(resolved.remote_cache)
    if len(tiers) < wanted or any(
        own["failures"] or (own["displaced"] and own["tokens"] < tokens) for own in tiers.values()
    ):
        err.print("Not all is stored: a cache failed, or is too small and dropped chunks.")
        raise typer.Exit(1)


def _text_files(paths: Sequence[Path], pattern: str) -> Iterator[Path]:
    """A file that was named must be text. In a folder, what is not text is passed over."""
    for path in paths:
        if not os.path.isdir(path):
            if not os.path.isfile(path) or not read_text(path).strip():
                raise PromptError(f"{path} is not a file with text in it")
            yield path
            continue
        for file in _walk(path, pattern):
            try:
                if read_text(file).strip():
                    yield file
                else:
                    err.print(f"Skipped: {printable(str(file))} is empty")
            except PromptError as error:
                err.print(f"Skipped: {printable(str(error))}")


def _walk(top: Path, pattern: str) -> Iterator[Path]:
    """Without hidden files and folders, or links to folders."""
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if fnmatch(file.name, pattern) and os.path.isfile(file))


def _parts(engine: "KVBoost", text: str) -> list[list[int]]:
    """A text too long for the model or the pool is read in parts, which serve as moved text."""
    from kvboost.api import client_of

    tokens = client_of(engine).inputs.encoder.tokenize(text)
    room = min(engine.context_length, engine.cache_stats()["total_slots"])
    return [tokens[start : start + room] for start in range(0, len(tokens), room)]
