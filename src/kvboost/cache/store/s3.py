"""The remote tier on S3-compatible storage."""

import asyncio
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlsplit

from obstore.store import S3Store

from kvboost.cache.store.record import FORMAT, Bytes, RecordHeader, header_size
from kvboost.cache.store.tier import (
    HEADER_READ_BYTES,
    MAX_REMOTE_RECORDS,
    Address,
    Feed,
    PersistentTier,
    PutResult,
)
from kvboost.errors import OptionError

RECORD_NAME = re.compile(r"\d{13}-[0-9a-f]{32}\.kv")
CONNECT_TIMEOUT, REQUEST_TIMEOUT = timedelta(seconds=2), timedelta(seconds=10)
# S3 expects clients to retry an occasional 500 or 503. A request that timed out is past the
# `retry_timeout`, so an outage is left to the circuit breaker.
RETRIES: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=1)}
ENDPOINT_VARIABLES = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"  # by precedence
MAX_CLOCK_SKEW = 60  # seconds by which another machine's clock, or its upload, may be late
MAX_CONCURRENT_GETS, SWEEP_SECONDS = 32, 3600


class S3Tier(PersistentTier):
    """The records of one model fingerprint, as objects in a bucket.

    An object's name begins with the time of its upload, so a listing from a recent name on serves
    as the change feed. Writers also delete the objects that are older than `lifetime`.
    """

    def __init__(self, url: str, fingerprint: bytes, lifetime: float) -> None:
        parts = urlsplit(url)
        settings = _settings_of(parts)
        root = f"{parts.path.strip('/')}/kvboost-v{FORMAT}".lstrip("/")
        self._open = partial(
            S3Store,
            parts.netloc,
            client_options={
                "allow_http": settings.get("endpoint", "").startswith("http://"),
                "connect_timeout": CONNECT_TIMEOUT,
                "timeout": REQUEST_TIMEOUT,
            },
            retry_config=RETRIES,
            **settings,
        )
        self._root, self._store = root, self._open(prefix=f"{root}/{fingerprint.hex()}")
        self._lifetime = lifetime
        self._reported: set[Address] = set()
        self._listed_at = self._swept_at = 0.0

    def changes(self) -> Feed:
        now = time.time()
        since = _timestamp(max(now - self._lifetime, self._listed_at - MAX_CLOCK_SKEW))
        self._reported = {name for name in self._reported.copy() if name >= since}
        sizes = self._list_sizes(since)
        new_names = sorted(sizes.keys() - self._reported)[-MAX_REMOTE_RECORDS:]
        for name, header_bytes in self._read_headers({name: sizes[name] for name in new_names}):
            yield name, header_bytes
            self._reported.add(name)
        self._listed_at = now

    def inventory(self) -> Feed:
        return self._read_headers(self._list_sizes(None))

    def touch(self, addresses: Sequence[Address]) -> list[Address]:
        """Do nothing, since objects are deleted by age and not by use."""
        return []

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        return self._fetch(addresses, None)

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        now = time.time()
        name = f"{_timestamp(now)}-{header.key.hex()}.kv"
        self._store.put(name, record, use_multipart=False)
        self._reported.add(name)
        if now - self._swept_at < min(SWEEP_SECONDS, self._lifetime):
            return PutResult(name)
        self._swept_at, oldest = now, _timestamp(now - self._lifetime)
        self.delete([stored for stored in self._list_sizes(None) if stored < oldest])
        return PutResult(name)

    def delete(self, addresses: Sequence[Address]) -> None:
        if addresses:
            self._store.delete(list(addresses))

    def fingerprints(self) -> set[bytes]:
        names = self._open(prefix=self._root).list_with_delimiter()["common_prefixes"]
        return {bytes.fromhex(name) for name in names if re.fullmatch("[0-9a-f]{32}", name)}

    def _list_sizes(self, after: str | None) -> dict[Address, int]:
        """Return the size of each record whose name sorts after `after`, if that is given."""
        objects = (
            item for page in self._store.list(offset=after, chunk_size=1000) for item in page
        )
        return {
            item["path"]: item["size"] for item in objects if RECORD_NAME.fullmatch(item["path"])
        }

    def _read_headers(self, sizes: dict[Address, int]) -> Feed:
        # A range request for an empty object would fail.
        yield from ((name, b"") for name, size in sizes.items() if not size)
        non_empty = [name for name, size in sizes.items() if size]
        for start in range(0, len(non_empty), MAX_CONCURRENT_GETS):
            names = non_empty[start : start + MAX_CONCURRENT_GETS]
            for name, header_bytes in zip(
                names, self._fetch(names, HEADER_READ_BYTES), strict=True
            ):
                if header_bytes is not None and header_size(header_bytes) > len(header_bytes):
                    (header_bytes,) = self._fetch([name], header_size(header_bytes))
                yield name, header_bytes

    def _fetch(self, names: Sequence[Address], first_bytes: int | None) -> list[Bytes | None]:
        """Download objects concurrently, whole or their `first_bytes`. A missing one is None."""

        async def get_one(name: Address) -> Bytes | None:
            try:
                options: Any = {"range": (0, first_bytes)} if first_bytes else None
                response = await self._store.get_async(name, options=options)
                return memoryview(await response.bytes_async())
            except FileNotFoundError:
                return None

        async def get_all() -> list[Bytes | None]:
            return await asyncio.gather(*map(get_one, names))

        with suppress(RuntimeError):
            asyncio.get_running_loop()  # `run` refuses a thread that has one, as in a notebook
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, get_all()).result()
        return asyncio.run(get_all())


def _settings_of(url: SplitResult) -> dict[str, Any]:
    """Return the client's region and endpoint. The URL's endpoint overrides the environment's."""
    settings = dict(parse_qsl(url.query))
    endpoints = settings.get("endpoint"), *map(os.environ.get, ENDPOINT_VARIABLES)
    endpoint = next(filter(None, endpoints), "")
    if settings.keys() - {"endpoint", "region"} or "@" in url.netloc + endpoint:
        raise OptionError(
            "an s3:// remote_cache takes only ?endpoint= and ?region=; give credentials in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if endpoint:
        settings["endpoint"] = endpoint
        if os.environ.get("AWS_ENDPOINT_URL_S3", endpoint) != endpoint:
            settings["aws_endpoint_url_s3"] = endpoint  # or the client would prefer the variable
    return settings


def _timestamp(seconds: float) -> str:
    return f"{max(0, int(1000 * seconds)):013}"
