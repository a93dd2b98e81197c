"""Measures how much one API key's careless requests slow another key, and `/health`."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from select import select
from statistics import median
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

from kvboost.bench.load import Client
from kvboost.errors import OptionError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SHORT_TOKENS, POLL_SECONDS = 16, 0.05
TIMEOUT = 60  # seconds, which a failed poll counts as
LARGE_BODY = 8_000_000  # bytes, which is just under the default limit


@dataclass(frozen=True)
class Load:
    """A request that each of `clients` sends again and again."""

    name: str
    path: str
    body: dict[str, Any]
    clients: int = 1
    leaves_after: float | None = None  # seconds
    reads: bool = True


@dataclass(frozen=True)
class Outcome:
    load: str
    statuses: list[str]  # that the load got, or "none" if it left or was still running at the end
    alone_ms: float  # a short request's median time with no load
    median_ratio: float  # its time beside the load, over that
    worst_ratio: float
    worst_health_ms: float


def loads(context: int) -> list[Load]:
    hello = {"messages": [{"role": "user", "content": "Tell me a long story."}]}
    properties = {f"p{number}": {"type": "string"} for number in range(8000)}
    schema = {"type": "object", "properties": properties}
    endless = hello | {"n": 128, "ignore_eos": True, "stream": True}
    numbers = {"messages": [{"role": "user", "content": [1] * 250_000}]}
    messages = {"messages": [{"role": "user", "content": "a"}] * (LARGE_BODY // 30)}
    ids = [100 + number * 7 % 150 for number in range(min(6000, context - 1))]
    scored = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 1}
    parameters = {"truncate": min(1000, context // 2), "max_new_tokens": 1}
    truncated = {"inputs": "many words " * (LARGE_BODY // 11), "parameters": parameters}
    return [
        Load(
            "6 abandoned chats, n=32, 8,000 properties",
            CHAT,
            hello | {"n": 32, "json_schema": schema},
            6,
            0.7,
        ),
        Load("500 KB of numbers as content", CHAT, numbers),
        Load("8 MB of short messages", CHAT, messages),
        Load("n=128 with no limit on length", CHAT, endless),
        Load("2 streams of n=128 that nobody reads", CHAT, endless, 2, reads=False),
        Load(f"4 prompts of {len(ids):,} tokens with logprobs", COMPLETIONS, scored, 4),
        Load("8 MB with TGI's truncate", "/generate", truncated),
    ]


def isolation(
    url: str,
    key: str,
    careless_key: str,
    model: str,
    requests: int,
    report: Callable[[str, float], None],
) -> list[Outcome]:
    """For each of the loads, time `requests` short requests alone, and then beside it."""
    # Greedy replies would repeat each other, and speculative decoding would speed the later ones.
    body = {"model": model, "max_tokens": SHORT_TOKENS, "ignore_eos": True, "temperature": 1}
    client, careless = Client(url, key, body), Client(url, careless_key, body)

    def short_times() -> list[float]:
        times = []
        for _ in range(requests):
            start = time.perf_counter()
            client(f"{uuid4().hex[:6]}: which way is the harbour?")
            times.append(1000 * (time.perf_counter() - start))
        return times

    client("Hello")  # which also checks the URL and the key
    outcomes, server = [], _Server(url.removesuffix("/v1"), careless_key)
    for number, load in enumerate(every := loads(server.context_length())):
        report(load.name, number / len(every))
        careless("Hello")  # which waits until the key's rate limit has passed, so the load runs
        alone = median(short_times())
        with server.under(load) as (statuses, health_ms):
            times = short_times()
        ratios = median(times) / alone, max(times) / alone
        outcomes.append(
            Outcome(load.name, sorted(statuses) or ["none"], alone, *ratios, max(health_ms))
        )
    return outcomes


class _Server:
    def __init__(self, url: str, key: str) -> None:
        self._place, self._headers = urlsplit(url), {"Authorization": f"Bearer {key}"}

    def context_length(self) -> int:
        with self._sent("/v1/models", None) as connection:
            if (response := connection.getresponse()).status != 200:
                raise OptionError(f"the server answered --careless-key with {response.status}")
            return int(json.load(response)["data"][0].get("max_model_len", 4096))

    @contextmanager
    def under(self, load: Load) -> Iterator[tuple[set[str], list[float]]]:
        """Send a load and poll `/health`. Yield the load's statuses and the polls' times."""
        stop, statuses, health_ms = threading.Event(), set[str](), list[float]()
        body = json.dumps(load.body, separators=(",", ":")).encode()
        threads = [threading.Thread(target=self._poll_health, args=(stop, health_ms))]
        threads += [
            threading.Thread(target=self._repeat, args=(load, body, stop, statuses))
            for _ in range(load.clients)
        ]
        for thread in threads:
            thread.start()
        try:
            yield statuses, health_ms
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def _poll_health(self, stop: threading.Event, times: list[float]) -> None:
        while not times or not stop.wait(POLL_SECONDS):
            start, is_healthy = time.perf_counter(), False
            with suppress(OSError, HTTPException), self._sent("/health", None) as connection:
                is_healthy = connection.getresponse().status == 200
            times.append(1000 * (time.perf_counter() - start if is_healthy else TIMEOUT))

    def _repeat(self, load: Load, body: bytes, stop: threading.Event, statuses: set[str]) -> None:
        while not stop.wait(POLL_SECONDS):
            # A new schema each time, so that the server has to compile it.
            fresh = body.replace(b'"p0"', b'"%b"' % uuid4().hex.encode(), 1)
            with suppress(OSError, HTTPException), self._sent(load.path, fresh) as connection:
                leave = time.monotonic() + (load.leaves_after or float("inf"))
                while not select([connection.sock], [], [], POLL_SECONDS)[0]:
                    if stop.is_set() or time.monotonic() > leave:
                        break
                else:
                    statuses.add(str((response := connection.getresponse()).status))
                    while not stop.is_set() and (response.read1() if load.reads else stop.wait()):
                        pass

    @contextmanager
    def _sent(self, path: str, body: bytes | None) -> Iterator[HTTPConnection]:
        kind = HTTPSConnection if self._place.scheme == "https" else HTTPConnection
        with closing(kind(self._place.netloc, timeout=TIMEOUT)) as connection:
            connection.request(
                "POST" if body else "GET", self._place.path + path, body, self._headers
            )
            yield connection
