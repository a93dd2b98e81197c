"""A stream is never silent: its headers and pings come while its request is still queued."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import requests

from kvboost.server.routes.anthropic import EventWriter
from tests.server import test_anthropic, test_openai
from tests.server.hosts import HELLO, until


@pytest.fixture(autouse=True)
def _quick_pings(monkeypatch):
    monkeypatch.setattr("kvboost.server.wire.PING_SECONDS", 0.01)


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        ("/v1/chat/completions", [": ping"] * 3),
        ("/v1/completions", [": ping"] * 3),
        ("/generate_stream", [": ping"] * 3),
        ("/v1/messages", ["message_start", "ping", "ping"]),
        ("/v1/responses", ["response.created", *["response.in_progress"] * 2]),
    ],
)
def test_each_protocol_pings_in_its_own_form_before_any_token(host, passes, path, kinds):
    body = {"messages": HELLO, "input": "Hi", "prompt": "Hi", "inputs": "Hi", "stream": True}
    if path == "/v1/responses":
        del body["prompt"]
    with requests.post(host()[1] + path, json=body, stream=True, timeout=120) as response:
        lines = (x for x in response.iter_lines(None, True) if x.startswith((":", "data:")))
        first = [x if x[0] == ":" else json.loads(x[6:])["type"] for x in islice(lines, 3)]
    assert (response.status_code, first) == (200, kinds)
    passes.release(10)


def test_the_sdks_read_through_pings_and_get_the_true_usage(host, passes, monkeypatch):
    engine, url = host()
    passes.release(1)
    engine.warm(HELLO)
    openai, anthropic = test_openai.client_of(url), test_anthropic.client_of(url)
    asked = {"model": "any", "messages": HELLO, "max_tokens": 2}

    def by_chat():
        with openai.chat.completions.stream(**asked, stream_options={"include_usage": True}) as x:
            return (
                x.until_done().current_completion_snapshot.usage.prompt_tokens_details.cached_tokens
            )

    def by_responses():
        *_, last = openai.responses.create(model="a", input=HELLO, max_output_tokens=2, stream=True)
        return last.response.usage.input_tokens_details.cached_tokens

    def by_messages():
        return test_anthropic.final(anthropic, **asked).usage.cache_read_input_tokens

    started, start = [], EventWriter._start
    monkeypatch.setattr(EventWriter, "_start", lambda self: started.append(1) or start(self))
    with ThreadPoolExecutor() as threads:
        cached = [threads.submit(each) for each in (by_chat, by_responses, by_messages)]
        until(lambda: started)
        passes.release(100)
    assert min(each.result() for each in cached) > len(HELLO[0]["content"])
