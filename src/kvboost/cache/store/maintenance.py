"""Inspects and cleans the disk and remote tiers without an engine, for all models in them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvboost.cache.store.breaker import redact_error
from kvboost.cache.store.disk import DiskTier
from kvboost.cache.store.factory import open_remote, resolve_folder, secrets_of
from kvboost.cache.store.folder import CacheFolder
from kvboost.cache.store.record import DamagedRecordError, read_header, read_record, record_size
from kvboost.cache.store.tier import Address, PersistentTier
from kvboost.errors import KVBoostError, StorageError
from kvboost.options import Options

DELETE_BATCH = 256  # records for each request to a store, or each hold of the folder's lock


@dataclass
class TierSummary:
    """What a scan found in one tier. The field names are the keys of `kvboost cache --json`."""

    tier: str
    spaces: int = 0  # the number of model fingerprints
    chunks: int = 0
    tokens: int = 0
    snapshots: int = 0
    bytes: int = 0
    damaged: list[Address] = field(default_factory=list)


def scan_tiers(
    options: Options,
    *,
    verify_kv: bool = False,
    should_delete: Callable[[bool], bool] = lambda _: False,
) -> Iterator[TierSummary]:
    """Yield a summary of each persistent tier that the options name.

    `verify_kv` also reads the KV and checks its checksum. `should_delete` is called for each
    record, with whether that record is damaged.
    """
    openers: dict[str, Callable[[bytes], PersistentTier]] = {}
    if folder := options.disk_cache_dir:
        if not (root := resolve_folder(folder)).is_dir():
            raise StorageError(f"there is no folder {folder}")
        openers["disk"] = lambda fingerprint: DiskTier(root, fingerprint, None)
    if url := options.remote_cache:
        openers["remote"] = lambda fingerprint: open_remote(url, fingerprint, math.inf)
    for name, opener in openers.items():
        summary = TierSummary(name)
        try:
            for fingerprint in opener(bytes(16)).fingerprints():
                _scan_tier(opener(fingerprint), summary, verify_kv, should_delete)
            if name == "disk" and should_delete(True):
                CacheFolder(root).discard_unfinished()
        except KVBoostError:
            raise
        except Exception as error:  # each client library has its own errors
            reason = redact_error(error, secrets_of(url or ""))
            raise StorageError(f"the {name} cache failed: {reason}") from None
        yield summary


def _scan_tier(
    tier: PersistentTier,
    summary: TierSummary,
    verify_kv: bool,
    should_delete: Callable[[bool], bool],
) -> None:
    """Add the records of one model fingerprint to `summary`, and delete those that should go."""
    headers = {
        address: header_bytes
        for address, header_bytes in tier.inventory()
        if header_bytes is not None
    }
    summary.spaces += bool(headers)
    to_delete = []
    for address, header_bytes in headers.items():
        damaged = False
        try:
            header = read_header(header_bytes)
            if verify_kv and (record := tier.get([address])[0]) is not None:
                read_record(record)
            if header.is_snapshot:
                summary.snapshots += 1
            else:
                summary.chunks += 1
                summary.tokens += len(header.tokens)
            summary.bytes += record_size(header_bytes)
        except DamagedRecordError:
            summary.damaged.append(address)
            damaged = True
        if should_delete(damaged):
            to_delete.append(address)
    for start in range(0, len(to_delete), DELETE_BATCH):
        tier.delete(to_delete[start : start + DELETE_BATCH])
