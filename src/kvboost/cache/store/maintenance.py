"""Looks after the disk and the remote tier from outside an engine, for every model in them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvboost.cache.store.breaker import scrubbed
from kvboost.cache.store.disk import Disk
from kvboost.cache.store.factory import folder_named, open_remote, secrets_of
from kvboost.cache.store.folder import Folder
from kvboost.cache.store.record import Damaged, read_label, read_record, record_size
from kvboost.cache.store.tier import Address, PersistentTier
from kvboost.errors import KVBoostError, StorageError
from kvboost.options import Options


@dataclass
class TierSummary:
    tier: str
    spaces: int = 0  # models, and ways of storing their KV
    chunks: int = 0
    tokens: int = 0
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
        if not (top := folder_named(folder)).is_dir():
            raise StorageError(f"there is no folder {folder}")
        openers["disk"] = lambda space: Disk(top, space, None)
    if url := options.remote_cache:
        openers["remote"] = lambda space: open_remote(url, space, math.inf)
    for name, opener in openers.items():
        found = TierSummary(name)
        try:
            for space in opener(bytes(16)).spaces():
                _survey(opener(space), found, verify_kv, should_delete)
            if name == "disk" and should_delete(True):
                Folder(top).discard_unfinished()
        except KVBoostError:
            raise
        except Exception as error:  # each client has its own
            reason = scrubbed(error, secrets_of(url or ""))
            raise StorageError(f"the {name} cache failed: {reason}") from None
        yield found


def _survey(
    tier: PersistentTier, found: TierSummary, verify_kv: bool, should_delete: Callable[[bool], bool]
) -> None:
    heads = {address: head for address, head in tier.inventory() if head is not None}
    found.spaces += bool(heads)
    for address, head in heads.items():
        damaged = False
        try:
            label = read_label(head)
            if verify_kv and (record := tier.get([address])[0]) is not None:
                read_record(record)
            found.chunks += 1
            found.tokens += len(label.tokens)
            found.bytes += record_size(head)
        except Damaged:
            found.damaged.append(address)
            damaged = True
        if should_delete(damaged):
            tier.delete([address])
