"""`kvboost cache`: inspects, verifies and clears the disk and remote tiers."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvboost.cli.flags import Json
from kvboost.cli.terminal import one_line, out, print_json, print_table
from kvboost.errors import OptionError
from kvboost.options import Options

if TYPE_CHECKING:
    from kvboost.cache.store.maintenance import TierSummary

app = typer.Typer(
    help="Inspect, verify or clear the disk or remote KV cache.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[str | None, typer.Option("--disk-cache-dir", help="Folder of the disk cache.")]
Remote = Annotated[str | None, typer.Option("--remote-cache", help="URL of the remote cache.")]


@app.command()
def info(folder: Folder = None, remote: Remote = None, as_json: Json = False) -> None:
    """Show how much is stored, across all models."""
    _show("Stored", _scan(_tier_options(folder, remote)), as_json)


@app.command()
def verify(
    folder: Folder = None,
    remote: Remote = None,
    repair: Annotated[bool, typer.Option("--repair", help="Delete the damaged chunks.")] = False,
    as_json: Json = False,
) -> None:
    """Check every chunk, of every model, against its checksums.

    Exits with status 1 if a damaged chunk remains.
    """
    summaries = _scan(
        _tier_options(folder, remote), verify_kv=True, should_delete=lambda bad: bad and repair
    )
    _show("Checked", summaries, as_json, is_verified=True)
    damaged = [address for tier in summaries for address in tier.damaged]
    for address in () if as_json else damaged:
        out.print(f"{'Deleted' if repair else 'Damaged'}: {one_line(address)}", soft_wrap=True)
    if damaged and not repair:
        raise typer.Exit(1)


@app.command()
def clear(folder: Folder = None, remote: Remote = None, as_json: Json = False) -> None:
    """Delete every chunk, of every model.

    Other files and keys are left alone. A remote cache is cleared only if --remote-cache names it,
    never through the environment variable alone.
    """
    disk_dir = _tier_options(folder, remote).disk_cache_dir
    if not disk_dir and not remote:
        raise OptionError(
            "a remote cache may be shared, so to clear it, name it with --remote-cache"
        )
    options = Options(disk_cache_dir=disk_dir, remote_cache=remote)
    _show("Deleted", _scan(options, should_delete=lambda _: True), as_json)


def _tier_options(folder: str | None, remote: str | None) -> Options:
    """Return options for the tiers that the flags name, or else those set in the environment."""
    flags = {"disk_cache_dir": folder, "remote_cache": remote}
    options = Options.resolve({}) if folder is None and remote is None else Options.named(flags)
    if not options.disk_cache_dir and not options.remote_cache:
        raise OptionError("give --disk-cache-dir or --remote-cache")
    return options


def _scan(options: Options, **scan_options: Any) -> list["TierSummary"]:
    from kvboost.cache.store.factory import check_tiers
    from kvboost.cache.store.maintenance import scan_tiers

    check_tiers(options)
    return list(scan_tiers(options, **scan_options))


def _show(
    title: str, summaries: list["TierSummary"], as_json: bool, is_verified: bool = False
) -> None:
    if as_json:
        print_json({tier.tier: tier for tier in summaries})
        return
    # Only `verify` reads the KV, so "0 damaged" from another command would be misleading.
    rows = [
        {
            "tier": tier.tier,
            "models": f"{tier.spaces:,}",
            "chunks": f"{tier.chunks:,}",
            "tokens": f"{tier.tokens:,}",
            "snapshots": f"{tier.snapshots:,}",
            "MB": f"{tier.bytes / 1e6:,.1f}",
            "damaged": str(len(tier.damaged)) if is_verified or tier.damaged else "",
        }
        for tier in summaries
    ]
    print_table(title, rows)
    for tier in summaries:
        if not tier.chunks and not tier.snapshots and not tier.damaged:
            out.print(f"The {tier.tier} cache has no chunks written by KVBoost.")
