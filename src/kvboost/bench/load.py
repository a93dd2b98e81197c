"""Load-tests an OpenAI-compatible server with the `rag` workload, from concurrent clients."""

import json
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from statistics import median
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from kvboost.bench.speed.workloads import NEW_QUESTION, ask
from kvboost.errors import OptionError

REQUEST_TIMEOUT = 3600  # seconds, since a request may be queued behind all the others


@dataclass(frozen=True)
class Timing:
    """The TTFT of one request, and the token usage that the server reported for it."""

    ttft: float  # seconds
    usage: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """The throughput, TTFT and token totals of one load test."""

    requests: int
    clients: int
    requests_per_sec: float
    median_ttft_ms: float
    worst_ttft_ms: float
    prompt_tokens: int  # this field and the next two are totals that the server reported
    cached_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class Client:
    """A callable that streams one chat completion from the server, and times it."""

    url: str  # the base URL, including /v1
    key: str | None
    body: dict[str, Any]

    def __call__(self, prompt: str) -> Timing:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | self.body
        request = Request(f"{self.url}/chat/completions", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if self.key:  # the key must not be forwarded on a redirect
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        try:
            return _timed(request)
        except HTTPError as error:
            detail = error.read(300).decode(errors="replace")
            raise OptionError(f"the server answered {error.code}: {detail}") from None
        except (OSError, HTTPException, ValueError, AttributeError, TypeError) as error:
            raise OptionError(f"{self.url} did not return a chat completion: {error}") from None


def load(
    client: Client,
    passages: Sequence[str],
    clients: int,
    requests: int,
    report: Callable[[str, float], None],
) -> Outcome:
    """Warm the server's cache with `passages`, then time `requests` concurrent requests.

    The passages are warmed in two prompts. Each timed request has a random half of them.
    """
    # The generator is unseeded, so that a run gets no prefix hits from an earlier run's prompts.
    rng, half = random.Random(), len(passages) // 2
    for seen in (passages[:half], passages[half:]):
        report("prefilling the passages", 0)
        client(ask(list(seen)))
    prompts = [ask(rng.sample(passages, half), NEW_QUESTION) for _ in range(requests)]
    start, timings = time.perf_counter(), []
    with ThreadPoolExecutor(clients) as threads:
        for timing in threads.map(client, prompts):
            timings.append(timing)
            report("requests", len(timings) / requests)
    seconds = time.perf_counter() - start
    ttfts_ms = [1000 * timing.ttft for timing in timings]
    usages = [timing.usage for timing in timings]
    details = [usage.get("prompt_tokens_details") or {} for usage in usages]
    return Outcome(
        requests=requests,
        clients=clients,
        requests_per_sec=requests / seconds,
        median_ttft_ms=median(ttfts_ms),
        worst_ttft_ms=max(ttfts_ms),
        prompt_tokens=sum(usage.get("prompt_tokens", 0) for usage in usages),
        cached_tokens=sum(detail.get("cached_tokens", 0) for detail in details),
        generated_tokens=sum(usage.get("completion_tokens", 0) for usage in usages),
    )


def _timed(request: Request) -> Timing:
    """Send `request`, and consume its event stream to measure TTFT and collect the usage."""
    start, ttft = time.perf_counter(), None
    usage: dict[str, Any] = {}
    with urlopen(request, timeout=REQUEST_TIMEOUT) as response:
        for line in response:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if event.get("error"):
                raise ValueError(event["error"])
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                if not ttft and (choice["delta"].get("content") or choice.get("finish_reason")):
                    ttft = time.perf_counter() - start
    if ttft is None:
        raise ValueError("the stream ended before its first token")
    return Timing(ttft, usage)
