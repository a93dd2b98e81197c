"""Tests of times to live in the tiers."""

import pytest

from tests.models import text

DOCUMENT = text(0, 300)


def found(engine, prompt=DOCUMENT):
    return engine.explain([*prompt, 1], 1).cached_tokens


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("first", "then", "left"), [(None, 60, 0), (200, 60, 0), (60, 200, 300)])
def test_the_last_ttl_holds_across_restarts_and_cuts(
    serve, lasting, skip_ahead, bits, first, then, left
):
    for ttl, size in ((first, 128), (then, 50)):
        with serve(kv_cache_bits=bits, chunk_size=size, **lasting) as engine:
            engine.warm(DOCUMENT, ttl=ttl)
    last = serve(kv_cache_bits=bits, **lasting)
    assert found(last) == 300
    skip_ahead(100)
    assert found(last) == found(serve(kv_cache_bits=bits, **lasting)) == left


@pytest.mark.parametrize(("first", "then", "left"), [(None, 60, 0), (60, 200, 300)])
def test_an_engine_heeds_a_ttl_that_another_gave_later(
    serve, tmp_path, skip_ahead, first, then, left
):
    writer = serve(disk_cache_dir=tmp_path)
    writer.warm(DOCUMENT, ttl=first)
    writer.flush()
    other = serve(disk_cache_dir=tmp_path)
    writer.warm(DOCUMENT, ttl=then)
    writer.close()
    skip_ahead(100)
    for _ in range(2):
        other.cache_stats()
        other.flush()
        assert found(other) == left
    assert len(list(tmp_path.rglob("*.kv"))) == left // 100


def test_a_ttl_reaches_host_memory(serve, skip_ahead):
    engine = serve(max_cache_bytes=768 * 310, max_host_bytes="1MB")
    for prompt, ttl in ((DOCUMENT, None), (text(1, 300), None), (DOCUMENT, 60)):
        engine.warm(prompt, ttl=ttl)
    skip_ahead(100)
    assert (found(engine), found(engine, text(1, 300))) == (0, 300)


def test_text_that_was_loaded_to_be_moved_still_expires(serve, tmp_path, skip_ahead):
    with serve(disk_cache_dir=tmp_path) as first:
        first.warm(DOCUMENT, ttl=60)
    engine = serve(disk_cache_dir=tmp_path)
    assert found(engine, [5, *DOCUMENT]) > 200
    skip_ahead(100)
    assert found(engine, [5, *DOCUMENT]) == 0


@pytest.mark.parametrize("pin", [False, True])
def test_a_prompt_that_diverges_from_the_text_does_not_keep_it(serve, tmp_path, skip_ahead, pin):
    engine = serve(disk_cache_dir=tmp_path)
    engine.warm(DOCUMENT[:100], ttl=60, pin=pin)
    engine.generate(DOCUMENT[:95] + text(1, 20), 1)
    engine.flush()
    skip_ahead(100)
    assert found(engine) == 0


def test_text_that_stays_in_use_is_shared_again_after_the_remote_ttl(serve, remote, skip_ahead):
    engine = serve(remote_cache=remote.url, remote_ttl=500)
    for _ in range(2):
        remote.empty()
        engine.warm(DOCUMENT)
        engine.flush()
        assert remote.records() == 3
        skip_ahead(501)


def test_a_short_remote_ttl_does_not_cut_short_the_change_feed_of_others(serve, valkey):
    for seed, ttl in enumerate((5000, 100)):
        with serve(
            remote_cache=(valkey if seed else valkey.emptied()).url, remote_ttl=ttl
        ) as engine:
            engine.warm(text(seed, 50))
    client = valkey.client()
    assert client.ttl(*client.scan_iter("*:news")) > 4000
