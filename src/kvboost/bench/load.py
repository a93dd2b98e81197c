"""The `rag` workload against any OpenAI-compatible server, from many clients at once."""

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

PATIENCE = 3600  # seconds, since a request may stand in line behind all the others


@dataclass(frozen=True)
class Timing:
    first_token: float  # seconds
    usage: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    requests: int
    clients: int
    requests_per_sec: float
    median_ttft_ms: float
    worst_ttft_ms: float
    prompt_tokens: int  # these three are as the server says
    cached_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class Client:
    url: str  # up to and with /v1
    key: str | None
    body: dict[str, Any]

    def __call__(self, prompt: str) -> Timing:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | self.body
        request = Request(f"{self.url}/chat/completions", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if self.key:  # and not to wherever a redirect leads
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        try:
            return _timed(request)
        except HTTPError as error:
            said = error.read(300).decode(errors="replace")
            raise OptionError(f"the server answered {error.code}: {said}") from None
        except (OSError, HTTPException, ValueError, AttributeError, TypeError) as error:
            raise OptionError(f"{self.url} gave no chat completion: {error}") from None


def load(
    client: Client,
    passages: Sequence[str],
    clients: int,
    requests: int,
    report: Callable[[str, float], None],
) -> Outcome:
    """The server first reads all passages, in two prompts. Each request then has half of them."""
    # Each run has an order of its own, so that none finds an earlier one's prompts.
    chance, half = random.Random(), len(passages) // 2
    for seen in (passages[:half], passages[half:]):
        report("reading the passages", 0)
        client(ask(list(seen)))
    prompts = [ask(chance.sample(passages, half), NEW_QUESTION) for _ in range(requests)]
    start, timings = time.perf_counter(), []
    with ThreadPoolExecutor(clients) as threads:
        for timing in threads.map(client, prompts):
            timings.append(timing)
            report("requests", len(timings) / requests)
    rate, firsts = requests / (time.perf_counter() - start), [1000 * t.first_token for t in timings]
    usages = [timing.usage for timing in timings]
    return Outcome(
        *(requests, clients, rate, median(firsts), max(firsts)),
        sum(usage.get("prompt_tokens", 0) for usage in usages),
        sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for usage in usages),
        sum(usage.get("completion_tokens", 0) for usage in usages),
    )


def _timed(request: Request) -> Timing:
    start, first = time.perf_counter(), None
    usage: dict[str, Any] = {}
    with urlopen(request, timeout=PATIENCE) as response:
        for line in response:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if event.get("error"):
                raise ValueError(event["error"])
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                if not first and (choice["delta"].get("content") or choice.get("finish_reason")):
                    first = time.perf_counter() - start
    if first is None:
        raise ValueError("the stream had no token")
    return Timing(first, usage)
