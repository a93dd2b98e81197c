"""`kvboost cache`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvboost.cli.flags import Json
from kvboost.cli.terminal import out, print_json, print_table, printable
from kvboost.errors import OptionError
from kvboost.options import Options

if TYPE_CHECKING:
    from kvboost.cache.store.maintenance import Survey

app = typer.Typer(
    help="Look after the disk or the remote cache, for every model in it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

CHECKED = "Checked"

Folder = Annotated[str | None, typer.Option("--disk-cache-dir", help="The folder.")]
Remote = Annotated[str | None, typer.Option("--remote-cache", help="The URL.")]


@app.command()
def info(folder: Folder = None, remote: Remote = None, as_json: Json = False) -> None:
    """Say how much is stored."""
    _show("Stored", _surveyed(_chosen(folder, remote)), as_json)


@app.command()
def verify(
    folder: Folder = None,
    remote: Remote = None,
    repair: Annotated[bool, typer.Option("--repair", help="Delete what is damaged.")] = False,
    as_json: Json = False,
) -> None:
    """Check every chunk against its checksums. Exits with 1 if a damaged one remains."""
    found = _surveyed(_chosen(folder, remote), thorough=True, deletes=lambda bad: bad and repair)
    _show(CHECKED, found, as_json)
    damaged = [address for each in found for address in each.damaged]
    for address in () if as_json else damaged:
        out.print(f"{'Deleted' if repair else 'Damaged'}: {printable(address)}", soft_wrap=True)
    if damaged and not repair:
        raise typer.Exit(1)


@app.command()
def clear(folder: Folder = None, remote: Remote = None, as_json: Json = False) -> None:
    """Delete every chunk, and nothing else. A remote cache is cleared only if the flag names it."""
    own = _chosen(folder, remote).disk_cache_dir
    if not own and not remote:
        raise OptionError("others may share a remote cache, so name it with --remote-cache")
    options = Options(disk_cache_dir=own, remote_cache=remote)
    _show("Deleted", _surveyed(options, deletes=lambda _: True), as_json)


def _chosen(folder: str | None, remote: str | None) -> Options:
    """The tiers that the flags name, or else those of the environment."""
    given = {"disk_cache_dir": folder, "remote_cache": remote}
    options = Options.resolve({}) if folder is None and remote is None else Options.named(given)
    if not options.disk_cache_dir and not options.remote_cache:
        raise OptionError("give --disk-cache-dir or --remote-cache")
    return options


def _surveyed(options: Options, **how: Any) -> list["Survey"]:
    from kvboost.cache.store.factory import check_tiers
    from kvboost.cache.store.maintenance import survey

    check_tiers(options)
    return list(survey(options, **how))


def _show(title: str, found: list["Survey"], as_json: bool) -> None:
    if as_json:
        print_json({each.tier: each for each in found})
        return
    columns = ["tier", "models", "chunks", "tokens", "MB", "damaged"]
    rows = [
        [
            each.tier,
            *(f"{n:,}" for n in (each.spaces, each.chunks, each.tokens)),
            *(f"{each.bytes / 1e6:,.1f}", str(len(each.damaged))),
        ]
        for each in found
    ]
    # Only a check reads the KV, so elsewhere a count of 0 would promise too much.
    shown = None if title == CHECKED or any(each.damaged for each in found) else -1
    print_table(title, columns[:shown], [row[:shown] for row in rows])
    for each in found:
        if not each.chunks and not each.damaged:
            out.print(f"The {each.tier} cache has no chunks of KVBoost's.")
