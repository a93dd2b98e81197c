"""Clients that leave, an engine that dies, a full queue, SIGTERM, and a crowd."""

import gc
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from kvboost.engine.scheduler import Scheduler
from kvboost.model import ModelRunner
from tests.models import assert_no_leak, text
from tests.server.hosts import post, sent, streamed, until

LONG = {"max_tokens": 3000, "ignore_eos": True, "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [1, 9], ids=["prefill", "decode"])
def test_work_stops_within_a_step_when_its_client_leaves(host, passes, steps, stream):
    engine, url = host({"max_step_tokens": 20})
    scheduler = engine._client.core.scheduler
    passes.release(steps)
    with sent(url, prompt=text(0, 100), stream=stream, **LONG):
        until(lambda: passes.begun == steps + 1)
        with sent(url, prompt=text(1, 100), stream=stream, **LONG):
            until(lambda: scheduler.arrivals)
            both = [*scheduler.running.values(), *scheduler.arrivals]
    until(lambda: all(sequence in scheduler.aborts for sequence in both))
    passes.release(100)
    until(lambda: all(sequence.is_done for sequence in both))
    assert passes.begun == steps + 1
    assert_no_leak(engine)


@pytest.mark.parametrize("path", ["/v1/warm", "/v1/explain"])
def test_warming_and_explaining_stop_too(host, passes, path):
    engine, url = host({"max_step_tokens": 4})
    passes.release(25)
    engine.warm(text(0, 100))
    with sent(url, path, prompt=[1, *text(0, 100), *text(1, 20)]):
        until(lambda: passes.begun == 26)
        scheduler = engine._client.core.scheduler
        (sequence,) = scheduler.running.values()
    until(lambda: sequence in scheduler.aborts)
    passes.release(100)
    until(lambda: sequence.is_done)
    assert passes.begun == 26


def test_an_output_ends_where_pins_leave_no_more_room(host, passes):
    engine, url = host({"max_cache_bytes": 384 * 300})
    with ThreadPoolExecutor() as threads:
        running = threads.submit(post, url, prompt=text(1, 100), **LONG)
        until(lambda: passes.begun)
        pinning = threads.submit(post, url, "/v1/warm", prompt=text(0, 100), pin=True)
        until(lambda: engine._client.core.scheduler.arrivals)
        passes.release(10**4)
    after = post(url, prompt=text(0, 250), **LONG).json()
    assert pinning.result().ok
    assert [each["usage"]["completion_tokens"] for each in (running.result().json(), after)] == [
        101,
        51,
    ]
    assert after["choices"][0]["finish_reason"] == "length"


def test_no_part_of_a_stop_string_is_streamed(host, script):
    script("a EN b END c")
    chunks = streamed(post(host()[1], prompt="go", stop="END", stream=True))
    assert "".join(each["choices"][0]["text"] for each in chunks) == "a EN b "
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_a_full_queue_is_a_429_until_there_is_room(host, passes):
    _, url = host(max_queue=2)
    with sent(url, prompt="a", n=2, **LONG):
        until(lambda: passes.begun)
        refused = post(url, prompt="b")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert requests.get(f"{url}/health").ok
    passes.release(10**4)
    until(lambda: post(url, prompt="b").ok)


def test_a_failure_is_that_requests_alone_and_keeps_its_prompt_out_of_the_log(
    host, monkeypatch, caplog
):
    _, url = host()
    run, calls, prompt = ModelRunner.run, iter(range(99)), "confidential"

    def failing(*given):
        if next(calls) in (0, 3):
            raise KeyError(prompt)
        return run(*given)

    monkeypatch.setattr(ModelRunner, "run", failing)
    assert post(url, prompt=prompt, **LONG).status_code == 500
    assert (
        streamed(post(url, prompt=prompt, stream=True, **LONG))[-1]["error"]["type"] == "api_error"
    )
    assert post(url, prompt=prompt).ok
    assert "KeyError" in caplog.text
    assert prompt not in caplog.text


def test_when_the_engine_thread_dies_health_fails_and_no_request_hangs(host, passes, monkeypatch):
    def die(*_):
        raise SystemExit

    engine, url = host()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(post, url, prompt="a", **LONG)
        until(lambda: passes.begun)
        waiting = threads.submit(post, url, prompt="b", **LONG)
        until(lambda: engine._client.core.scheduler.arrivals)
        monkeypatch.setattr(Scheduler, "_admit", die)
        passes.release()
        answers = [running.result(), waiting.result(), post(url, prompt="c")]
    assert [each.status_code for each in (*answers, requests.get(f"{url}/health"))] == [503] * 4


def test_sigterm_drains_requests_and_flushes_the_cache(launched, folder, tmp_path):
    log, cache = tmp_path / "log", tmp_path / "kv"
    with launched(folder, log, "--disk-cache-dir", cache) as (process, url):
        body = LONG | {"prompt": "confidential", "max_tokens": 400, "stream": True}
        response = requests.post(f"{url}/v1/completions", json=body, stream=True)
        process.terminate()
        assert streamed(response)[-1]["choices"][0]["finish_reason"] == "length"
        process.wait()
    assert len(list(cache.rglob("*.kv"))) == 4
    assert "400 generated" in log.read_text()
    assert "confidential" not in log.read_text()


def test_metrics_count_what_was_served(host, tmp_path):
    _, url = host({"disk_cache_dir": tmp_path})
    for _ in range(2):
        post(url, prompt=text(0, 50), max_tokens=3, ignore_eos=True)
    families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
    found = {(each.name, *each.labels.values()): each.value for f in families for each in f.samples}
    assert found["kvboost_time_to_first_token_seconds_count",] == 2
    assert found["kvboost_time_per_output_token_seconds_bucket", "+Inf"] == 2
    assert [found["kvboost_prompt_tokens_total", kind] for kind in ("exact", "new")] == [49, 51]
    assert (found["kvboost_generated_tokens_total",], found["kvboost_waiting_requests",]) == (6, 0)
    assert found["kvboost_tier_loaded_tokens_total", "disk"] == 0
    assert requests.delete(f"{url}/v1/cache").json()["cached_slots"] == 0


def test_a_crowd_on_a_tight_cache(host):
    """LOAD_REQUESTS=1000 gives the long run."""
    engine, url = host({"max_cache_bytes": 384 * 800, "chunk_size": 32})
    chance, count = random.Random(0), int(os.environ.get("LOAD_REQUESTS", "120"))
    prompts = [
        [t for seed in chance.sample(range(6), 3) for t in text(seed, 40)] for _ in range(20)
    ]
    asked = [(prompt, 150 if n % 4 == 0 else 8) for n, prompt in enumerate(prompts)]
    alone = [engine.generate(*each, "baseline", ignore_eos=True).output_text for each in asked]

    def one(number):
        own = random.Random(number)
        prompt, length = asked[which := own.randrange(len(asked))]
        body = LONG | {"prompt": prompt, "max_tokens": length}
        if number % 10 == 0:
            with sent(url, **body, stream=True) as connection:
                return own.random() < 0.5 and not connection.recv(1)
        found = post(url, **body, cache_mode=own.choice([None, "prefix_cache"])).json()
        exact = found["usage"]["prompt_tokens_details"]["exact"]
        assert found["usage"]["completion_tokens"] == length
        assert not exact or found["choices"][0]["text"] == alone[which]
        return exact

    def memory_after(numbers):
        with ThreadPoolExecutor(32) as clients:
            assert sum(clients.map(one, numbers)) > len(numbers) // 3
        until(lambda: not engine._client._engine_thread.sequences)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        half, whole = memory_after(range(count // 2)), memory_after(range(count // 2, count))
    finally:
        tracemalloc.stop()
    assert whole - half < 300_000
    assert min(engine.cache_stats()[name] for name in ("pauses", "evictions")) > 0
    assert_no_leak(engine)
