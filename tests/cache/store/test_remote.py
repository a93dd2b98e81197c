"""Tests of the behaviour that the remote tiers share."""

import time

import pytest

from kvboost.cache.store import breaker, fetch
from kvboost.cache.store import s3 as bucket
from kvboost.cache.store.maintenance import scan_tiers
from kvboost.options import Options
from tests.models import assert_as_stock, text
from tests.server.hosts import until
from tests.servers import PASSWORD, finish_fetching


@pytest.mark.parametrize("fault", ["stalled", "down"])
def test_requests_go_on_without_a_failing_store_and_use_it_when_it_is_back(
    serve, model, remote, fault, caplog, monkeypatch
):
    monkeypatch.setattr(fetch, "STALL_TIMEOUT", 1)
    monkeypatch.setattr(bucket, "REQUEST_TIMEOUT", "2s")
    engine = serve(remote_cache=remote.url)
    with getattr(remote, fault)():
        for seed in range(3):
            assert_as_stock(model, text(seed, 50), engine.generate(text(seed, 50), 2))
        engine.flush()
    finish_fetching()
    assert 1 <= len(caplog.records) <= 2  # for reading, and for writing
    assert PASSWORD not in caplog.text + repr(engine.options) + repr(engine.cache_stats())

    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + breaker.MAX_BACKOFF + 1)
    monkeypatch.setattr(fetch, "STALL_TIMEOUT", 10)
    with serve(remote_cache=remote.url) as other:
        other.warm(text(7, 100))
    assert engine.generate(text(7, 150), 1).cached_tokens == 100
    engine.close()
    assert serve(remote_cache=remote.url).generate(text(7, 150), 1).cached_tokens == 149


def test_a_change_feed_that_was_cut_short_does_not_hide_later_records(serve, s3):
    engine, other = serve(remote_cache=s3.emptied().url), serve(remote_cache=s3.url)
    finish_fetching()
    other.warm(text(0, 300))
    other.flush()
    engine._client.core.cache.tiers._persistent[-1].sync_catalog(0)  # reads one record of three
    other.warm(text(1, 100))
    other.flush()
    assert engine.generate(text(1, 101), 1).cached_tokens == 100


def test_a_prompt_that_is_all_on_disk_does_not_wait_for_the_remote(
    serve, valkey, tmp_path, monkeypatch
):
    with serve(disk_cache_dir=tmp_path) as first:
        first.warm(text(0, 100))
    engine, reads = serve(disk_cache_dir=tmp_path, remote_cache=valkey.emptied().url), []
    finish_fetching()
    remote = engine._client.core.cache.tiers._persistent[-1]
    monkeypatch.setattr(remote, "run_exclusive", reads.append)
    assert (engine.generate(text(0, 100), 1).cached_tokens, reads) == (99, [])
    engine.generate(text(1, 100), 1)
    assert len(reads) == 1


def test_a_long_chunk_is_cataloged_too(serve, remote):
    with serve(remote_cache=remote.url, chunk_strategy="document") as first:
        first.warm(text(0, 1020))
    assert serve(remote_cache=remote.url).generate(text(0, 1021), 1).cached_tokens == 1020


def test_an_empty_object_costs_only_itself_and_a_scan_needs_no_change_feed(serve, s3, valkey):
    for server in (s3, valkey):
        with serve(remote_cache=server.emptied().url) as first:
            first.warm(text(0, 100))
    key = s3.call("GET", "/bucket?list-type=2").decode().split("<Key>")[1].split("<")[0]
    s3.call("PUT", f"/bucket/{key[:-35]}{'0' * 32}.kv")
    assert serve(remote_cache=s3.url).explain(text(0, 101)).cached_tokens == 100
    valkey.client().delete(*valkey.client().scan_iter("*:news"))
    for server in (s3, valkey):
        (found,) = scan_tiers(Options(remote_cache=server.url), should_delete=lambda _: True)
        assert (found.chunks, server.records()) == (1, 0)


def test_a_long_change_feed_is_read_in_slices_and_to_its_end(serve, remote, monkeypatch):
    with serve(remote_cache=remote.url, chunk_size=30) as first:
        first.warm(text(0, 300))
    monkeypatch.setattr("kvboost.cache.store.tier_client.FEED_SLICE_SECONDS", 0)
    engine = serve(remote_cache=remote.url)
    until(lambda: engine.cache_stats()["tiers"]["remote"]["chunks"] == 10)
