"""The remote tier on S3-compatible storage. Names begin with the time, so a listing gives news."""

import asyncio
import os
import re
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from obstore.store import S3Store

from kvboost.cache.store.record import FORMAT, Bytes, RecordHeader, head_size
from kvboost.cache.store.tier import FIRST_BYTES, MOST_REMOTE_RECORDS, Address, Put
from kvboost.errors import OptionError

OWN_NAME = re.compile(r"\d{13}-[0-9a-f]{32}\.kv")
CONNECT, WHOLE_CALL = timedelta(seconds=2), timedelta(seconds=10)
SKEW = 60  # seconds by which another machine's clock, or its upload, may be late
AT_ONCE, SWEEP_SECONDS = 32, 3600


class S3Tier:
    def __init__(self, url: str, space: bytes, lifetime: float) -> None:
        parts = urlsplit(url)
        settings: dict[str, Any] = dict(parse_qsl(parts.query))
        endpoint = settings.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL", "")
        if settings.keys() - {"endpoint", "region"} or "@" in parts.netloc + endpoint:
            raise OptionError(
                "an s3:// remote_cache takes only ?endpoint= and ?region=; give credentials in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        top = f"{parts.path.strip('/')}/kvboost-v{FORMAT}".lstrip("/")
        self._open = partial(
            S3Store,
            parts.netloc,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "connect_timeout": CONNECT,
                "timeout": WHOLE_CALL,
            },
            retry_config={"max_retries": 0},
            **settings,
        )
        self._top, self._store = top, self._open(prefix=f"{top}/{space.hex()}")
        self._lifetime = lifetime
        self._told: set[Address] = set()
        self._listed_at = self._swept_at = 0.0

    def news(self) -> Iterator[tuple[Address, Bytes | None]]:
        now = time.time()
        since = _stamp(max(now - self._lifetime, self._listed_at - SKEW))
        self._told = {name for name in self._told.copy() if name >= since}
        sizes = self._sizes(since)
        fresh = sorted(sizes.keys() - self._told)[-MOST_REMOTE_RECORDS:]
        for name, head in self._heads({name: sizes[name] for name in fresh}):
            yield name, head
            self._told.add(name)
        self._listed_at = now

    def inventory(self) -> Iterator[tuple[Address, Bytes | None]]:
        return self._heads(self._sizes(None))

    def touch(self, addresses: Sequence[Address]) -> None:
        """Objects leave by their age."""

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        return self._fetch(addresses, None)

    def put(self, label: RecordHeader, record: Bytes) -> Put:
        now = time.time()
        name = f"{_stamp(now)}-{label.key.hex()}.kv"
        self._store.put(name, record, use_multipart=False)
        self._told.add(name)
        if now - self._swept_at < min(SWEEP_SECONDS, self._lifetime):
            return Put(name)
        self._swept_at, oldest = now, _stamp(now - self._lifetime)
        self.delete([each for each in self._sizes(None) if each < oldest])
        return Put(name)

    def delete(self, addresses: Sequence[Address]) -> None:
        if addresses:
            self._store.delete(list(addresses))

    def spaces(self) -> set[bytes]:
        names = self._open(prefix=self._top).list_with_delimiter()["common_prefixes"]
        return {bytes.fromhex(name) for name in names if re.fullmatch("[0-9a-f]{32}", name)}

    def _sizes(self, after: str | None) -> dict[Address, int]:
        found = (each for page in self._store.list(offset=after, chunk_size=1000) for each in page)
        return {each["path"]: each["size"] for each in found if OWN_NAME.fullmatch(each["path"])}

    def _heads(self, sizes: dict[Address, int]) -> Iterator[tuple[Address, Bytes | None]]:
        yield from ((name, b"") for name, size in sizes.items() if not size)  # it has no range
        filled = [name for name, size in sizes.items() if size]
        for start in range(0, len(filled), AT_ONCE):
            names = filled[start : start + AT_ONCE]
            for name, head in zip(names, self._fetch(names, FIRST_BYTES), strict=True):
                if head is not None and head_size(head) > len(head):
                    (head,) = self._fetch([name], head_size(head))
                yield name, head

    def _fetch(self, names: Sequence[Address], first_bytes: int | None) -> list[Bytes | None]:
        async def one(name: Address) -> Bytes | None:
            try:
                options: Any = {"range": (0, first_bytes)} if first_bytes else None
                reply = await self._store.get_async(name, options=options)
                return memoryview(await reply.bytes_async())
            except FileNotFoundError:
                return None

        async def together() -> list[Bytes | None]:
            return await asyncio.gather(*map(one, names))

        return asyncio.run(together())


def _stamp(seconds: float) -> str:
    return f"{max(0, int(1000 * seconds)):013}"
