"""Tests of the behaviour that all tiers share."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from kvboost import OptionError
from kvboost.cache.store import costs, fetch, writer
from kvboost.cache.store.disk import DiskTier
from kvboost.options import Generation
from tests.models import assert_as_stock, text, tiny_model
from tests.servers import finish_fetching

TOKEN_BYTES = 768
DOCUMENT, ASKED = text(0, 300), [*text(0, 290), 1, 2, 3]
PASSAGES = [text(n, 100) for n in range(1, 7)]


def joined(*numbers):
    return [token for number in numbers for token in PASSAGES[number]]


def tier_of(engine, name=None):
    tiers = engine.cache_stats()["tiers"]
    return tiers[name] if name else next(iter(tiers.values()))


@pytest.mark.parametrize("mode", ["prefix_cache", "chunk_kv_reuse"])
def test_a_new_engine_gives_the_very_logits_that_memory_gave(serve, lasting, mode):
    with serve(dtype=None, chunk_size=32, **lasting) as first:
        first.warm(DOCUMENT)
        expected = first.generate(ASKED, 1)
    result = serve(dtype=None, chunk_size=50, **lasting).generate(ASKED, 1, mode)
    assert (result.cached_tokens, result.exact) == (292, True)
    assert torch.equal(result.first_token_logits, expected.first_token_logits)


def test_a_running_engine_finds_shuffled_passages_that_another_stored(serve, lasting):
    first, second, alone = (serve(chunk_size=32, **each) for each in (lasting, lasting, {}))
    for engine in (first, alone):
        engine.warm(joined(0, 1, 2))
        engine.generate([1, *joined(1, 2, 4), 2], 1)  # the last is prefilled after moved text
        engine.flush()
    prompt = [2, *joined(4, 0, 2), *text(9, 20)]
    result, expected = second.generate(prompt, 1), alone.generate(prompt, 1)
    assert result.moved_tokens == expected.moved_tokens >= 240
    assert torch.equal(result.first_token_logits, expected.first_token_logits)
    assert serve(**lasting).generate([1, *joined(1, 2, 4)], 1, "prefix_cache").cached_tokens < 20


def test_another_process_with_another_hash_seed_hits(folder, kvboost, tmp_path, valkey, s3):
    tiers = [f"--disk-cache-dir={tmp_path}"]
    tiers += [f"--remote-cache={server.emptied().url}" for server in (valkey, s3)]
    command = ["generate", "--json", f"--model={folder}", "--cache-salt=a"]
    command.append("a sentence of some length")
    here = [json.loads(kvboost(*command, tier)[1]) for tier in tiers]
    program = f"""
from kvboost.cli import app
for tier in {tiers!r}:
    app([*{command!r}, tier], standalone_mode=False)
"""
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    lines = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
    ).splitlines()
    for first, second in zip(here, map(json.loads, lines), strict=True):
        assert (first["cached_tokens"], second["cached_tokens"]) == (0, 25)
        assert first["first_token_logits"] == second["first_token_logits"]


def test_a_salt_hides_its_text_in_every_tier(serve, lasting):
    with serve(**lasting) as first:
        first.warm(DOCUMENT, cache_salt="ours")
        first.verify_correctness()  # whose namespace is private
        first.flush()
        assert tier_of(first)["tokens"] == 300
    for salt, prompt, found in (("other", ASKED, 0), (None, [5, *ASKED], 0), ("ours", ASKED, 290)):
        assert serve(**lasting).generate(prompt, 1, cache_salt=salt).cached_tokens == found


def changed_weight():
    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight[3, 3] += 0.25
    return model


@pytest.mark.parametrize(
    "other",
    [
        {"model": changed_weight()},
        {"model": tiny_model(rms_norm_eps=0.1)},
        {"model": tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 500.0})},
        {"model": tiny_model(hidden_act="gelu")},
        {"dtype": None},
        {"kv_cache_bits": 8},
    ],
)
def test_kv_is_shared_only_where_all_that_shapes_it_is_equal(serve, tmp_path, other):
    with serve(tiny_model(), disk_cache_dir=tmp_path) as first:
        first.warm(DOCUMENT)
    assert serve(disk_cache_dir=tmp_path, **other).generate(ASKED, 1).cached_tokens == 0
    renamed = tiny_model(name_or_path="elsewhere", use_cache=False)
    assert serve(renamed, disk_cache_dir=tmp_path).explain(ASKED).cached_tokens == 290


def test_evicted_chunks_are_demoted_to_host_memory_and_come_back(serve, model):
    engine = serve(
        max_cache_bytes=320 * TOKEN_BYTES, max_host_bytes=650 * TOKEN_BYTES, chunk_size=50
    )
    for seed in range(3):
        engine.warm(text(seed, 300))
    assert tier_of(engine, "host")["tokens"] == 600
    result = engine.generate([7, *text(1, 300)], 1)
    assert result.moved_tokens == 0  # originals and copies do not fit the pool together
    engine.warm(text(4, 300))
    assert tier_of(engine, "host")["tokens"] <= 650
    prompt = [7, *text(1, 310)]
    result = engine.generate(prompt, 3)
    assert result.cached_tokens == 301
    assert_as_stock(model, prompt, result)


def test_a_chunk_from_a_slow_tier_is_promoted_to_every_faster_one(serve, remote, tmp_path):
    with serve(remote_cache=remote.url) as first:
        first.warm(DOCUMENT)
    second = serve(remote_cache=remote.url, disk_cache_dir=tmp_path)
    assert [second.generate(DOCUMENT, 1).cached_tokens for _ in range(2)] == [299, 299]
    second.flush()
    assert [tier_of(second, name)["loaded_tokens"] for name in ("remote", "disk")] == [300, 0]
    assert serve(disk_cache_dir=tmp_path).generate(DOCUMENT, 1).cached_tokens == 299


def test_a_conversation_leaves_no_superseded_records(serve, lasting):
    engine = serve(**lasting)
    for length in (20, 60, 100, 150):
        engine.generate(text(0, length), 1)
        engine.flush()
    stats = tier_of(serve(**lasting))
    assert (stats["chunks"], stats["tokens"]) == (2, 150)


def test_a_record_that_another_engine_replaced_with_a_longer_one_is_not_damaged(
    serve, lasting, caplog
):
    first = serve(chunk_size=32, max_cache_bytes=70 * TOKEN_BYTES, **lasting)
    for seed in (0, 1):  # the second text evicts the first from the pool
        first.warm(text(seed, 64))
        first.flush()
    with serve(chunk_size=64, **lasting) as second:
        second.warm(text(0, 64))
    first.explain(text(0, 65), 1)
    for engine in (first, serve(**lasting)):
        assert engine.explain(text(0, 65), 1).cached_tokens == 64
    assert not caplog.records


def test_reset_empties_the_disk_but_not_the_remote_tier(serve, remote, tmp_path):
    engine = serve(remote_cache=remote.url, disk_cache_dir=tmp_path)
    engine.warm(DOCUMENT)
    engine.flush()
    engine.reset_cache()
    assert (list(tmp_path.rglob("*.kv")), remote.records()) == ([], 3)


def test_baseline_touches_no_tier(serve, tmp_path):
    with serve(disk_cache_dir=tmp_path) as first:
        first.warm(DOCUMENT)
    engine = serve(disk_cache_dir=tmp_path)
    assert engine.generate(text(0, 400), 1, "baseline").cached_tokens == 0
    engine.flush()
    assert tier_of(engine)["loaded_tokens"] == tier_of(engine)["stored_tokens"] == 0


@pytest.fixture
def gate(monkeypatch):
    """Return a function that blocks a method of the disk tier until the event is set."""
    opened = threading.Event()

    def hold(name):
        method = getattr(DiskTier, name)
        monkeypatch.setattr(DiskTier, name, lambda *args: opened.wait() and method(*args))
        return opened

    yield hold
    opened.set()


def test_writes_wait_behind_requests_within_a_bound(serve, model, tmp_path, gate, monkeypatch):
    monkeypatch.setattr(writer, "MAX_COPIED_BYTES", 350 * TOKEN_BYTES)
    engine = serve(disk_cache_dir=tmp_path, max_cache_bytes=100 * TOKEN_BYTES)
    opened = gate("put")
    for seed in range(10):
        engine.warm(text(seed, 100))
    stats = engine.cache_stats()
    assert (
        stats["pending_writes"] == 4 < stats["dropped_writes"]
    )  # three copies, and the pool's own
    opened.set()
    engine.close()
    second = serve(disk_cache_dir=tmp_path)
    results = [second.generate(text(seed, 100), 2) for seed in range(10)]
    assert sum(result.cached_tokens == 99 for result in results) in (4, 5)
    for seed, result in enumerate(results):
        assert_as_stock(model, text(seed, 100), result)


def test_a_stalled_disk_holds_up_neither_other_requests_nor_its_own_for_long(
    serve, model, tmp_path, gate, monkeypatch
):
    with serve(disk_cache_dir=tmp_path) as first:
        first.warm(DOCUMENT)
    engine = serve(disk_cache_dir=tmp_path)
    monkeypatch.setattr(fetch, "STALL_TIMEOUT", 1.5)
    gate("get")
    slow, quick = engine.generate_batch([ASKED, [1, 2, 3]], 2)
    assert quick.total_ms < slow.ttft_ms
    assert slow.cached_tokens == 0
    assert_as_stock(model, ASKED, slow)


def test_a_tier_that_is_measured_slower_than_computing_is_skipped(serve, tmp_path, monkeypatch):
    with serve(disk_cache_dir=tmp_path) as first:
        for seed in range(3):
            first.warm(text(seed, 100))
    engine = serve(disk_cache_dir=tmp_path)
    tiers, clock = engine._client.core.cache.tiers, time.monotonic
    assert engine.generate(text(0, 100), 1).cached_tokens == 99
    tiers.prefill_cost.add(1, 1000)
    tiers._persistent[0].load_cost.add(100, 1000)
    assert engine.generate(text(1, 100), 1).cached_tokens == 0
    monkeypatch.setattr(costs.time, "monotonic", lambda: clock() + 31)
    assert engine.generate(text(2, 100), 1).cached_tokens == 99


def test_what_usually_follows_is_read_ahead(serve, tmp_path, monkeypatch):
    with serve(disk_cache_dir=tmp_path, chunk_size=50) as first:
        first.warm(DOCUMENT)
    engine, batches, get = serve(disk_cache_dir=tmp_path), [], DiskTier.get
    monkeypatch.setattr(
        DiskTier, "get", lambda tier, names: batches.append(len(names)) or get(tier, names)
    )
    engine.generate(DOCUMENT[:100], 1)
    finish_fetching()
    assert engine.generate(DOCUMENT, 1).cached_tokens == 299
    assert batches == [2, 4]


@pytest.mark.parametrize(
    "bad",
    [
        {"kv_cache_bits": 2},
        {"eviction": "fifo"},
        {"disk_cache_dir": ""},
        {"disk_cache_dir": __file__},
        {"disk_cache_dir": "~nobody-by-this-name/kv"},
        {"disk_cache_dir": "a" * 300},
        {"remote_cache": "s3://bucket?endpoint=http://me:hunter2@127.0.0.1:1"},
        {"remote_cache": "ftp://:hunter2@127.0.0.1"},
        {"remote_cache": "redis://:hunter2@127.0.0.1:port"},
        {"remote_cache": "redis://:hunter2@127.0.0.1?socket_timeout=hunter2"},
        {"remote_cache": "s3://key:hunter2@bucket?endpoint=http://127.0.0.1:1"},
    ],
)
def test_bad_options_are_named_without_their_passwords(serve, bad):
    with pytest.raises(OptionError, match=next(iter(bad))) as refused:
        serve(**bad)
    assert "hunter2" not in str(refused.value)


def test_pages_that_are_given_back_were_copied_for_their_writes(serve, model, tmp_path, gate):
    engine, opened = serve(disk_cache_dir=tmp_path), gate("put")
    engine.warm(text(0, 600))
    with engine._client.between_steps() as core:
        core.cache.shrink(600)
    opened.set()
    engine.close()
    result = serve(disk_cache_dir=tmp_path).generate(text(0, 601), 1)
    assert result.cached_tokens == 600
    assert_as_stock(model, text(0, 601), result)


def test_requests_that_go_first_do_not_wait_for_one_that_holds_the_fetch(serve, tmp_path, gate):
    engine = serve(disk_cache_dir=tmp_path)
    client, opened = engine._client, gate("find")
    first = client.inputs.for_generation(text(0, 20), Generation(1))
    client.submit([first])
    client.step()
    urgent = [
        client.inputs.for_generation(text(n, 20), Generation(1, priority=-1)) for n in range(1, 70)
    ]
    client.submit(urgent)
    opened.set()
    for _ in range(1000):
        client.step()
        finish_fetching()
    assert all(x.is_done for x in [first, *urgent])
