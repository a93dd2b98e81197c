"""A stream is never silent: its headers and pings come while its request is still queued."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import requests

from kvboost.server.routes.anthropic import EventWriter
from tests.server.clients import anthropic_client, final_message, openai_client
from tests.server.hosts import HELLO, until


@pytest.fixture(autouse=True)
def _quick_pings(monkeypatch):
    monkeypatch.setattr("kvboost.server.wire.PING_SECONDS", 0.01)


def events_of(response):
    return (json.loads(x[6:]) for x in response.iter_lines(None, True) if x.startswith("data:"))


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
    openai, anthropic = openai_client(url), anthropic_client(url)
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
        return final_message(anthropic, **asked).usage.cache_read_input_tokens

    started, start = [], EventWriter._start
    monkeypatch.setattr(EventWriter, "_start", lambda *given: started.append(1) or start(*given))
    with ThreadPoolExecutor() as threads:
        cached = [threads.submit(each) for each in (by_chat, by_responses, by_messages)]
        until(lambda: started)
        passes.release(100)
    assert min(each.result() for each in cached) > len(HELLO[0]["content"])


def test_a_message_that_starts_before_its_prefill_ends_does_not_claim_to_be_exact(host, passes):
    body = {"messages": HELLO, "max_tokens": 1, "stream": True}
    with requests.post(host()[1] + "/v1/messages", json=body, stream=True, timeout=120) as response:
        events = events_of(response)
        early = next(events)["message"]["usage"]
        passes.release(10)
        *_, late, _ = events
    assert (early["exact"], early["moved_tokens"]) == (None, None)
    assert (late["usage"]["exact"], late["usage"]["moved_tokens"]) == (True, 0)


def test_a_ping_within_a_response_has_the_output_so_far(host_family, passes):
    """OpenAI's Node SDK replaces the response that it is building by that of the ping."""
    engine, url = host_family("qwen3")
    engine.replies += ["<think>\nHm\n</think>\n\nYes, it is a long way from here."]
    body, said, released = {"input": "Hi", "stream": True}, "", 0
    with requests.post(url + "/v1/responses", json=body, stream=True, timeout=120) as response:
        for event in events_of(response):
            said += event.get("delta", "")
            if event["type"] == "response.in_progress":
                output = event["response"]["output"]
                assert "".join(item["content"][0]["text"] for item in output) == said
                if said.startswith("HmY"):
                    break
                if passes.begun > released:
                    passes.release()
                    released += 1
    assert [item["status"] for item in output] == ["completed", "in_progress"]
    passes.release(10)
