"""No client stalls another: what a request may cost is bounded, and is charged to its key."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import requests

from kvboost.bench import isolation
from kvboost.chat.prompts import PromptEncoder
from kvboost.sampling import grammar
from kvboost.server import bodies, workers
from kvboost.server.access import Caller
from tests.models import text
from tests.server.hosts import HELLO, post, sent, streamed, until

CHAT, KEYS = "/v1/chat/completions", {"api_keys": ("a", "b"), "admin_keys": ("admin",)}
LONG = {"max_tokens": 3000, "ignore_eos": True}


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        (CHAT, {"messages": [{"role": "user", "content": [1] * 250_000}]}, "131,072 values"),
        (CHAT, {"messages": [{"role": "user", "content": "a"}] * 200_000}, "commas, brackets"),
        ("/v1/completions", {"prompt": [1] * 200_000 + ["a"]}, "131,072 values"),
        ("/v1/completions", {"prompt": [1] * 200_000}, "maximum context length"),
        ("/tokenize", {"prompt": "a" * 2_000_000}, "at most 1,048,576 characters"),
    ],
)
def test_an_oversized_body_is_refused(process, path, body, said):
    response = post(process, path, "a", **body)
    assert (response.status_code, said in response.text) == (400, True)


def test_a_key_whose_parsing_is_stuck_holds_up_only_itself_and_its_left_requests_never_run(
    host, monkeypatch
):
    (_, url), parse, parsed, go = host(**KEYS), bodies.parse, [], threading.Event()

    def slow(data):
        parsed.append(json.loads(data)["prompt"])
        return (b"stuck" not in data or go.wait()) and parse(data)

    monkeypatch.setattr(bodies, "parse", slow)
    try:
        with sent(url, key="a", prompt="stuck"):
            until(lambda: parsed)
            with sent(url, key="a", prompt="left"):
                assert requests.get(f"{url}/health").ok
                assert post(url, key="b", prompt="other").ok
        metrics = f"{url}/metrics", None
        until(lambda: '"499"} 2' in requests.get(*metrics, headers={"x-api-key": "admin"}).text)
    finally:
        go.set()
    assert post(url, key="a", prompt="later").ok
    assert parsed == ["stuck", "other", "later"]


@pytest.mark.parametrize(("has_other", "waits"), [(True, [0, 15]), (False, [0, 0])])
def test_a_key_waits_for_its_share_of_the_time_only_if_another_is_active(
    monkeypatch, has_other, waits
):
    now, slept = [1000], []

    async def sleep(seconds):
        slept.append(max(0, seconds + now[0] - 1000 if seconds > 0 else 0))

    async def run():
        pool = workers.Workers()
        if has_other:
            await pool.run(Caller("b", False), int)
            slept.clear()
        for _ in range(2):
            await pool.run(Caller("a", False), lambda: now.append(now.pop() + 2))

    monkeypatch.setattr(workers, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(workers.asyncio, "sleep", sleep)
    asyncio.run(run())
    assert slept == waits


def test_a_schema_is_compiled_once_for_all_choices_and_requests_of_a_key(host, monkeypatch):
    (_, url), compiled, matcher = host(**KEYS), [], grammar.LLMatcher
    monkeypatch.setattr(
        grammar, "LLMatcher", lambda *x, **y: compiled.append(x) or matcher(*x, **y)
    )
    body = {"messages": HELLO, "n": 8, "seed": 1, "guided_choice": ["yes", "no"]}
    answers = [post(url, CHAT, key, **body).json()["choices"] for key in "aab"]
    assert {choice["message"]["content"] for each in answers for choice in each} == {"yes", "no"}
    assert len(compiled) == 2


def test_truncate_tokenizes_little_more_than_it_keeps(host, monkeypatch):
    (_, url), ids, lengths = host(), PromptEncoder._ids, []
    monkeypatch.setattr(PromptEncoder, "_ids", lambda *x: lengths.append(len(x[1])) or ids(*x))
    parameters = {"truncate": 100, "max_new_tokens": 1, "decoder_input_details": True}
    found = post(url, "/generate", inputs="a" * 4_000_000 + "z", parameters=parameters).json()
    assert "".join(token["text"] for token in found["details"]["prefill"]) == "a" * 99 + "z"
    assert sum(lengths) < 1000


def test_a_key_gets_its_share_of_a_queue_that_another_has_filled(host, passes):
    engine, url = host(max_queue=4, **KEYS)
    scheduler = engine._client.core.scheduler
    with sent(url, key="a", prompt="a", n=4, **LONG):
        until(lambda: passes.begun)
        with sent(url, key="b", prompt="b", n=2, **LONG):
            until(lambda: len(engine._client._engine_thread.sequences) == 6)
            assert [post(url, key=key, prompt="c").status_code for key in "ab"] == [429, 429]
            assert (
                len({x.request.owner for x in [*scheduler.arrivals, *scheduler.running.values()]})
                == 2
            )


def test_a_stream_that_nobody_reads_loses_its_place(host, caplog):
    caplog.set_level("INFO", "kvboost")
    engine, url = host(max_queue=8, client_timeout=0.2)
    with sent(url, prompt="a", n=8, stream=True, logprobs=20, **LONG):
        until(lambda: "408" in caplog.text and "client_not_reading" in caplog.text)
        assert post(url, prompt="b", n=8).ok
    until(lambda: not engine.cache_stats()["running_requests"])


def test_a_body_that_never_ends_times_out_and_open_bodies_count_against_their_key(
    host, monkeypatch
):
    def started(url, key):
        connection = socket.create_connection(("127.0.0.1", urlsplit(url).port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\nContent-Length: 100"
        connection.sendall(f"{head}\r\n\r\n".encode() + b" " * 99)
        return connection

    with started(host(client_timeout=0.1)[1], "a") as connection:
        assert b" 408 " in connection.recv(20)
    monkeypatch.setattr("kvboost.server.guard.MAX_OPEN_BYTES", 800)
    _, url = host(max_body_bytes=100, **KEYS)
    connections = [started(url, "a") for _ in range(4)]
    requests.get(f"{url}/health")  # which is read after them
    until(lambda: post(url, key="a", prompt="x" * 50).status_code == 429)
    assert post(url, key="b", prompt="x" * 50).ok
    for connection in connections:
        connection.close()
    until(lambda: post(url, key="a", prompt="x" * 50).ok)


def test_the_values_in_a_keys_open_bodies_are_limited_together(host, passes, monkeypatch):
    monkeypatch.setattr("kvboost.server.service.MAX_OPEN_VALUES", 100)
    _, url = host(**KEYS)
    body = {"prompt": "a", "stop_token_ids": [1] * 60}
    with sent(url, key="a", **body):
        until(lambda: passes.begun)
        assert post(url, key="a", **body).status_code == 429
        passes.release(10**4)
        assert post(url, key="b", **body).ok


def test_a_priority_of_another_kind_is_a_hint_and_a_whole_vocabulary_may_have_biases(process):
    assert post(process, key="a", prompt="a", priority="high").ok
    biases = dict.fromkeys(map(str, range(150_000)), -1)
    assert "vocabulary" in post(process, key="a", prompt="a", logit_bias=biases).text


def test_health_fails_while_a_step_is_stuck(host, passes):
    _, url = host(stall_seconds=0.05)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(post, url, prompt="a")
        until(lambda: "in one step" in requests.get(f"{url}/health").text)
        passes.release(10**4)
        assert running.result().ok
    until(lambda: requests.get(f"{url}/health").ok)


def test_the_end_of_the_drain_is_each_protocols_error(launched, folder, tmp_path):
    body = {"messages": HELLO, "max_tokens": 4000, "ignore_eos": True}
    flags = "--drain-seconds=1", "--batch-window-ms=10000"
    with launched(folder, log := tmp_path / "log", *flags) as (process, url):
        streams = [
            requests.post(url + path, json=body | {"stream": True}, stream=True)
            for path in (CHAT, "/v1/messages")
        ]
        with sent(url, "/generate", inputs="a") as whole:
            until(lambda: requests.get(f"{url}/v1/stats").json()["waiting_requests"] == 3)
            process.terminate()
            openai, anthropic = (streamed(stream)[-1] for stream in streams)
            answer = whole.makefile("rb").read()
        process.wait()
    assert (openai["error"]["code"], anthropic["type"]) == ("shutting_down", "error")
    assert answer.startswith(b"HTTP/1.1 503")
    assert answer.endswith(b'"error_type": "generation"}')
    assert "Traceback" not in log.read_text()


def test_only_an_admin_shares_text_and_then_every_key_has_it(process):
    body = {"prompt": text(90, 50), "shared": True}
    assert [post(process, "/v1/warm", key, **body).status_code for key in ("a", "admin")] == [
        403,
        200,
    ]
    for key in "ab":
        told = post(process, "/v1/explain", key, prompt=text(90, 80), cache_salt=key).json()
        assert (told["cached_tokens"], told["reason"]) == (50, "never_seen")


def test_the_load_benchmark_sends_each_careless_request(kvboost, process, monkeypatch):
    every = isolation.loads(4096)
    monkeypatch.setattr(isolation, "loads", lambda _: [every[1], every[3]])
    flags = "--api-key=b", "--careless-key=a", "--requests=40", "--json"
    code, out, _ = kvboost("bench", "load", f"{process}/v1", *flags)
    outcomes = json.loads(out)
    assert (code, [x["statuses"] for x in outcomes]) in [
        (0, [[s], ["200"]]) for s in ("400", "none")
    ]
    assert all(x["worst_ratio"] >= x["median_ratio"] > 0 for x in outcomes)
