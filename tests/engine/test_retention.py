"""Pins, times to live, the policy that needs real keys, and a machine short of memory."""

import pytest
import torch

from kvboost import BudgetError, OptionError
from kvboost.cache.manager import RESERVE
from kvboost.model import ModelRunner
from kvboost.model.compat import CACHE_NAME
from kvboost.options import Generation
from tests.models import assert_as_stock, text

TOKEN_BYTES = 768


def reused(engine, prompt):
    return engine.explain(prompt, 1, "prefix_cache").cached_tokens


@pytest.mark.parametrize("eviction", ["auto", "lru", "frequency", "importance"])
@pytest.mark.parametrize("cached_before", [False, True])
def test_pinned_text_stays_whatever_comes(serve, eviction, cached_before):
    engine = serve(chunk_size=16, max_cache_bytes=200 * TOKEN_BYTES, eviction=eviction)
    engine.warm(text(0, 70) if cached_before else [1])
    engine.warm(text(0, 70), pin=True)
    for seed in range(1, 9):
        engine.generate([*text(0, 70 - seed % 2 * 20), *text(seed, 50)], 2)
        engine.generate(text(seed, 120), 2)
    assert reused(engine, [*text(0, 70), 1]) == 70 == engine.cache_stats()["pinned_slots"]


def test_a_request_that_pins_leave_no_room_for_is_refused_and_others_go_on(serve):
    engine = serve(max_cache_bytes=200 * TOKEN_BYTES)
    engine.warm(text(0, 150), pin=True)
    with pytest.raises(BudgetError, match="150 of the cache's 200 are pinned"):
        engine.generate(text(1, 60), 1)
    assert engine.generate(text(0, 190), 5).cached_tokens == 150
    engine.reset_cache()
    assert engine.generate(text(1, 190), 1).generated_tokens == 1


def test_more_pins_than_max_chunks_are_refused(serve):
    engine = serve(chunk_size=10, max_chunks=5)
    engine.warm(text(0, 30), pin=True)
    with pytest.raises(BudgetError, match="6 chunks would be pinned"):
        engine.warm(text(1, 30), pin=True)
    stats = engine.cache_stats()
    assert (stats["hot_chunks"], stats["pinned_slots"]) == (5, 30)


@pytest.mark.parametrize("pin", [False, True])
def test_text_is_gone_after_its_ttl_even_from_under_later_text(serve, skip_ahead, pin):
    engine = serve()
    engine.warm(text(0, 100), ttl=60, pin=pin)
    engine.generate(text(0, 110), 1)
    skip_ahead(50)
    assert reused(engine, text(0, 120)) == 110
    skip_ahead(11)
    assert reused(engine, text(0, 120)) == 0 == engine.cache_stats()["pinned_slots"]


def test_a_ttl_is_renewed_but_never_cuts_a_pin_short(serve, skip_ahead):
    engine = serve()
    engine.warm(text(0, 50), pin=True)
    engine.warm(text(0, 90), ttl=10)
    engine.warm(text(0, 90), ttl=100)
    skip_ahead(50)
    assert reused(engine, text(0, 99)) == 90
    skip_ahead(51)
    assert reused(engine, text(0, 99)) == 50


@pytest.mark.parametrize("bad", [{"ttl": 0}, {"ttl": "1"}, {"ttl": float("nan")}, {"pin": 1}])
def test_a_bad_retention_policy_is_refused(serve, bad):
    with pytest.raises(OptionError, match=next(iter(bad))):
        serve().warm(text(0, 9), **bad)


def test_importance_evicts_the_largest_keys_first(serve, model):
    texts = [[token] * 16 for token in range(30, 36)]

    def norm(tokens):
        layers = model(torch.tensor([tokens]))[CACHE_NAME].layers
        return torch.stack([layer.keys for layer in layers]).norm(dim=-1).mean()

    engine = serve(eviction="importance", max_chunks=5)
    for each in texts:
        engine.warm(each)
    assert (
        [each for each in texts if not reused(engine, each)] == [max(texts, key=norm)] != texts[:1]
    )


def test_the_cache_shrinks_when_the_machine_is_short_of_memory(serve, model, monkeypatch):
    engine = serve(chunk_size=100, eviction="lru")
    for seed in (0, 1, 2, 5, 4):  # which begin differently
        engine.warm(text(seed, 200))
    monkeypatch.setattr("kvboost.cache.pool.free_host_memory", lambda: RESERVE - 390 * TOKEN_BYTES)
    assert_as_stock(model, text(4, 210), engine.generate(text(4, 210), 1))
    pool = engine._client.core.pool
    assert engine.cache_stats()["cached_slots"] == 610
    assert not pool.kv[:, :, :, 80:280].any()  # pages that were given back read as zeros
    assert_as_stock(model, text(2, 200), engine.generate(text(2, 200), 1))


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory: 9 bytes")])
def test_a_pass_that_runs_out_of_memory_is_tried_again_with_the_cache_emptied(
    serve, model, monkeypatch, error
):
    engine, run = serve(), ModelRunner.run
    engine.warm(text(0, 200))

    cache = engine._client.core.cache

    def needs_room(self, batch, pool):
        if cache.num_slots - cache.num_free > 200:
            raise error
        return run(self, batch, pool)

    monkeypatch.setattr(ModelRunner, "run", needs_room)
    assert_as_stock(model, text(1, 50), engine.generate(text(1, 50), 3))
    with pytest.raises(type(error)):
        engine.generate(text(2, 300), 1)


def test_a_request_that_runs_out_of_memory_fails_alone(serve, model, monkeypatch):
    engine, run = serve(), ModelRunner.run

    def short_of_memory(self, batch, pool):
        if any(len(rows.tokens) > 50 for rows in batch):
            raise torch.OutOfMemoryError
        return run(self, batch, pool)

    monkeypatch.setattr(ModelRunner, "run", short_of_memory)
    client = engine._client
    large, small = (client.inputs.for_generation(text(n, n), Generation(3)) for n in (90, 20))
    client.submit([large])
    client.run([small])
    assert_as_stock(model, text(20, 20), small.output.result(0))
    assert isinstance(large.output.error, torch.OutOfMemoryError)
