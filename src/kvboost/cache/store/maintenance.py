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
class Survey:
    tier: str
    spaces: int = 0  # models, and ways of storing their KV
    chunks: int = 0
    tokens: int = 0
    bytes: int = 0
    damaged: list[Address] = field(default_factory=list)


def survey(
    options: Options, *, thorough: bool = False, deletes: Callable[[bool], bool] = lambda _: False
) -> Iterator[Survey]:
    """`thorough` reads the KV too. `deletes` is asked of each record, and told if it is damaged."""
    openers: dict[str, Callable[[bytes], PersistentTier]] = {}
    if folder := options.disk_cache_dir:
        if not (top := folder_named(folder)).is_dir():
            raise StorageError(f"there is no folder {folder}")
        openers["disk"] = lambda space: Disk(top, space, None)
    if url := options.remote_cache:
        openers["remote"] = lambda space: open_remote(url, space, math.inf)
    for name, opener in openers.items():
        found = Survey(name)
        try:
            for space in opener(bytes(16)).spaces():
                _survey(opener(space), found, thorough, deletes)
            if name == "disk" and deletes(True):
                Folder(top).discard_unfinished()
        except KVBoostError:
            raise
        except Exception as error:  # each client has its own
            reason = scrubbed(error, secrets_of(url or ""))
            raise StorageError(f"the {name} cache failed: {reason}") from None
        yield found


def _survey(
    tier: PersistentTier, found: Survey, thorough: bool, deletes: Callable[[bool], bool]
) -> None:
    heads = {address: head for address, head in tier.inventory() if head is not None}
    found.spaces += bool(heads)
    for address, head in heads.items():
        damaged = False
        try:
            label = read_label(head)
            if thorough and (record := tier.get([address])[0]) is not None:
                read_record(record)
            found.chunks += 1
            found.tokens += len(label.tokens)
            found.bytes += record_size(head)
        except Damaged:
            found.damaged.append(address)
            damaged = True
        if deletes(damaged):
            tier.delete([address])
