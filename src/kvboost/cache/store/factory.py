"""Opens the tiers that the options ask for."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import torch

from kvboost.cache.manager import KVCacheManager
from kvboost.cache.memory import default_budget
from kvboost.cache.store.breaker import log
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.disk import DiskTier
from kvboost.cache.store.host import HostTier, PoolMemory
from kvboost.cache.store.host_memory import HostMemory, PinnedMemory
from kvboost.cache.store.inherited import (
    Inherited,
    InheritingTier,
    ReleasedCodec,
    ReleasedLayout,
    holds_kv_like,
)
from kvboost.cache.store.tier import PersistentTier, Tier
from kvboost.cache.store.tier_client import TierClient
from kvboost.cache.store.tiered import TieredStore
from kvboost.errors import KVBoostError, OptionError, StorageError
from kvboost.extras import require_extra
from kvboost.options import Options

Opener = Callable[[bytes], PersistentTier]  # opens a store's records of one model fingerprint


@dataclass(frozen=True)
class Identity:
    """The bytes that name a model and its arithmetic in the keys of stored KV."""

    own: bytes = b""
    # Returns what an earlier release may have named the same model, with the dtype of its KV. That
    # can be slow to find out, so it returns None unless it knows already, or is called with True.
    released: Callable[[bool], Mapping[bytes, torch.dtype] | None] = lambda compute: {}
    released_layout: ReleasedLayout | None = None  # None if that of today


def open_tiers(
    options: Options,
    device: torch.device,
    codec: Codec,
    identity: Identity,
    manager: KVCacheManager,
) -> TieredStore:
    """Open the tiers below a pool on `device`."""
    fingerprint, persistent = _fingerprint(identity.own, codec), []

    def open_client(
        name: str, own: Tier, opener: Opener, secrets: Sequence[str] = (), ttl: float | None = None
    ) -> TierClient:
        if inherited := _find_inherited(opener, identity, codec):
            own = InheritingTier(own, opener(inherited.fingerprint), inherited.fingerprint)
        return TierClient(name, own, fingerprint, codec, secrets, ttl, inherited)

    if options.disk_cache_dir:
        root = resolve_folder(options.disk_cache_dir)
        open_disk = partial(DiskTier, root, quota=options.max_disk_bytes)
        try:
            client = open_client("disk", disk := open_disk(fingerprint), open_disk)
        except StorageError as error:
            log.warning("the disk cache is not used: %a", str(error))
        else:
            persistent.append(client)
            with client.write_breaker.guard():
                disk.trim()
    if url := options.remote_cache:
        opener = partial(open_remote, url, lifetime=options.remote_ttl)
        persistent.append(
            open_client("remote", opener(fingerprint), opener, secrets_of(url), options.remote_ttl)
        )
    host = _open_host(options, device, codec, manager)
    host_client = TierClient("host", host, fingerprint, codec) if host else None
    return TieredStore(
        manager.storage, manager.quant_state, codec, fingerprint, host_client, persistent
    )


def _fingerprint(identity: bytes, codec: Codec) -> bytes:
    # The personalization b"space" is part of the stored format, so it must not change.
    return blake2b(b"%d:%b" % (codec.bits, identity), digest_size=16, person=b"space").digest()


def _find_inherited(opener: Opener, identity: Identity, codec: Codec) -> Inherited | None:
    """Return the identity under which a store holds an earlier release's KV of this model, if any.

    That identity is computed only if the store holds KV of this size under another fingerprint.
    """
    own = _fingerprint(identity.own, codec)
    layout = identity.released_layout or ReleasedLayout(codec.spec, codec.frequencies)

    def codec_for(dtype: torch.dtype) -> Codec:
        if not identity.released_layout and dtype == codec.spec.dtype:
            return codec
        spec = layout.spec.with_dtype(dtype)
        return ReleasedCodec(replace(layout, spec=spec), codec.bits, codec.spec)

    with suppress(Exception):  # a failing store is reported as soon as its change feed is read
        if (released := identity.released(False)) is None:
            others = opener(own).fingerprints() - {own}
            if any(holds_kv_like(opener(other), codec_for(layout.spec.dtype)) for other in others):
                released = identity.released(True)
        for name, dtype in (released or {}).items():
            if holds_kv_like(opener(fingerprint := _fingerprint(name, codec)), codec_for(dtype)):
                return Inherited(fingerprint, codec_for(dtype))
    return None


def check_tiers(options: Options) -> None:
    """Raise the errors in the tiers' options that can be found before a model is loaded."""
    if options.disk_cache_dir:
        resolve_folder(options.disk_cache_dir)
    if url := options.remote_cache:
        require_extra("s3" if urlsplit(url).scheme == "s3" else "valkey", "this remote_cache")


def resolve_folder(name: str) -> Path:
    """Return the path of `disk_cache_dir`, or raise `OptionError` if it cannot be a folder."""
    try:
        if (path := Path(name).expanduser().absolute()).is_file():
            raise OptionError(f"disk_cache_dir must be a folder, but {name} is a file")
    except (OSError, RuntimeError) as error:
        raise OptionError(f"disk_cache_dir cannot be used: {error}") from None
    return path


def _open_host(
    options: Options, device: torch.device, codec: Codec, manager: KVCacheManager
) -> HostTier | None:
    """Return the host tier, in memory of its own or in the pool's, or None if there is no need."""
    if options.max_host_bytes or device.type == "cuda":
        budget = options.max_host_bytes or default_budget(torch.device("cpu"))
        return HostTier(PinnedMemory(budget) if device.type == "cuda" else HostMemory(budget))
    return HostTier(PoolMemory(manager)) if codec.lossy else None


def open_remote(url: str, fingerprint: bytes, lifetime: float) -> PersistentTier:
    """Open the remote tier for the URL's scheme. Its records expire after `lifetime` seconds."""
    try:
        if urlsplit(url).scheme == "s3":
            from kvboost.cache.store.s3 import S3Tier

            return S3Tier(url, fingerprint, lifetime)
        from kvboost.cache.store.valkey import ValkeyTier

        return ValkeyTier(url, fingerprint, lifetime)
    except KVBoostError:
        raise
    except Exception as error:  # the error's message may quote the password
        raise OptionError(f"the client refused remote_cache ({type(error).__name__})") from None


def secrets_of(url: str) -> list[str]:
    """Return the passwords and credentials that messages about this remote tier must not show."""
    parts = urlsplit(url)
    secrets = [
        parts.password,
        unquote(parts.password or ""),
        dict(parse_qsl(parts.query)).get("password"),
    ]
    secrets += [os.environ.get(name) for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")]
    return [secret for secret in secrets if secret]
