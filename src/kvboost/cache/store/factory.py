"""Sets up the tiers that the options ask for."""

import os
from hashlib import blake2b
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import torch

from kvboost.cache.manager import KVCacheManager
from kvboost.cache.memory import default_budget
from kvboost.cache.store.breaker import log
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.disk import Disk
from kvboost.cache.store.host import Host, PoolMemory
from kvboost.cache.store.host_memory import HostMemory
from kvboost.cache.store.tier import PersistentTier
from kvboost.cache.store.tier_client import TierClient
from kvboost.cache.store.tiered import TieredStore
from kvboost.errors import KVBoostError, OptionError, StorageError
from kvboost.extras import require_extra
from kvboost.options import Options


def open_tiers(
    options: Options, device: torch.device, codec: Codec, identity: bytes, manager: KVCacheManager
) -> TieredStore:
    """Open the tiers below a pool on `device`. `identity` names the model and its arithmetic."""
    space = blake2b(b"%d:%b" % (codec.bits, identity), digest_size=16, person=b"space").digest()
    persistent = []
    if options.disk_cache_dir:
        try:
            disk = Disk(folder_named(options.disk_cache_dir), space, options.max_disk_bytes)
        except StorageError as error:
            log.warning("the disk cache is not used: %a", str(error))
        else:
            persistent.append(client := TierClient("disk", disk, space, codec))
            with client.writing.guarding():
                disk.trim()
    if url := options.remote_cache:
        remote = open_remote(url, space, options.remote_ttl)
        persistent.append(
            TierClient("remote", remote, space, codec, secrets_of(url), options.remote_ttl)
        )
    host = _host(options, device, codec, manager)
    host_client = TierClient("host", host, space, codec) if host else None
    return TieredStore(manager.storage, manager.loss, codec, space, host_client, persistent)


def check_tiers(options: Options) -> None:
    """What can be refused before a model loads."""
    if options.disk_cache_dir:
        folder_named(options.disk_cache_dir)
    if url := options.remote_cache:
        require_extra("s3" if urlsplit(url).scheme == "s3" else "valkey", "this remote_cache")


def folder_named(name: str) -> Path:
    try:
        if (path := Path(name).expanduser()).is_file():
            raise OptionError(f"disk_cache_dir must be a folder, but {name} is a file")
    except (OSError, RuntimeError) as error:
        raise OptionError(f"disk_cache_dir cannot be used: {error}") from None
    return path


def _host(
    options: Options, device: torch.device, codec: Codec, manager: KVCacheManager
) -> Host | None:
    if options.max_host_bytes or device.type == "cuda":
        budget = options.max_host_bytes or default_budget(torch.device("cpu"))
        return Host(HostMemory(budget, device))
    return Host(PoolMemory(manager)) if codec.lossy else None


def open_remote(url: str, space: bytes, lifetime: float) -> PersistentTier:
    try:
        if urlsplit(url).scheme == "s3":
            from kvboost.cache.store.s3 import S3Tier

            return S3Tier(url, space, lifetime)
        from kvboost.cache.store.valkey import ValkeyTier

        return ValkeyTier(url, space, lifetime)
    except KVBoostError:
        raise
    except Exception as error:  # its text may quote the password
        raise OptionError(f"the client refused remote_cache ({type(error).__name__})") from None


def secrets_of(url: str) -> list[str]:
    parts = urlsplit(url)
    found = [
        parts.password,
        unquote(parts.password or ""),
        dict(parse_qsl(parts.query)).get("password"),
    ]
    found += [os.environ.get(name) for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")]
    return [each for each in found if each]
