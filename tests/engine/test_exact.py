import pytest

from kvboost import BudgetError, GenerationMode, ModelError
from kvboost.cache.manager import KVCacheManager
from tests.models import assert_as_stock, real_tokenizer, text, tiny_model

TOKEN_BYTES = 768  # of the tiny model in float32


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 64])
def test_the_same_prompt_twice_computes_one_row(serve, model, steps, length):
    engine, prompt = serve(chunk_size=16), text(0, length)
    first = engine.generate(prompt, 4)
    steps.clear()
    second = engine.generate(prompt, 4)
    assert (first.cached_tokens, second.cached_tokens, steps[0]) == (0, length - 1, [1])
    assert second.exact
    assert_as_stock(model, prompt, second)


def test_a_warmed_last_token_that_merges_is_not_reused(serve):
    model = tiny_model(vocab_size=len(real_tokenizer()))
    engine = serve(model, real_tokenizer())
    ids = real_tokenizer().encode("This is the ending of it")
    engine.warm("This is the end")
    result = engine.generate("This is the ending of it", 4)
    assert result.cached_tokens == 3
    assert_as_stock(model, ids, result)


def test_an_exact_hit_copies_nothing(serve):
    engine = serve()
    engine.warm(text(0, 300))
    for seed in (1, 2):
        engine.generate([*text(0, 200), seed, 3, 4], 1)
    assert engine.cache_stats()["cached_slots"] == 300 + 2 * 3
    assert engine._client.core.cache._allocator.touched == 300 + 2 * 3


def test_outputs_are_cached_without_another_prefill(serve, model, steps):
    engine = serve()
    first = engine.generate(text(0, 50), 30, ignore_eos=True)
    prompt = text(0, 50) + first.token_ids + text(1, 5)
    second = engine.generate(prompt, 1)
    assert second.cached_tokens == 79
    assert sum(map(sum, steps)) == len(prompt)
    assert_as_stock(model, prompt, second)


def test_two_continuations_of_a_prefix_do_not_see_each_other(serve, model):
    engine = serve()
    engine.warm(text(0, 100))
    prompts = [[*text(0, 70), seed, seed] for seed in (1, 2)]
    streams = [engine.stream(prompt, 12, ignore_eos=True) for prompt in prompts]
    for stream in streams:
        next(stream)
    for prompt, stream in zip(prompts, streams, strict=True):
        list(stream)
        assert stream.result.cached_tokens == 70
        assert_as_stock(model, prompt, stream.result)
    assert_as_stock(model, text(0, 100), engine.generate(text(0, 100), 4))


def test_baseline_neither_reads_nor_writes(serve):
    engine = serve()
    engine.warm(text(0, 40))
    before = engine.cache_stats()
    assert engine.generate(text(0, 60), 4, GenerationMode.BASELINE).cached_tokens == 0
    assert engine.cache_stats() == before


def test_salts_share_nothing(serve):
    engine, salts = serve(), [None, "", "a", "b", "\ud800"]
    for shift, salt in enumerate(salts):
        assert engine.generate(text(0, 200), 1, cache_salt=salt).cached_tokens == 0
        assert engine.generate(text(0, 200), 1, cache_salt=salt).cached_tokens == 199
        assert engine.generate(text(0, 200)[shift + 1 :], 1, cache_salt=f"{shift}").exact
    assert engine.warm(text(0, 200), cache_salt="c") == 2


def test_warm_counts_new_chunks(serve, steps):
    engine = serve(chunk_size=16)
    assert [engine.warm(text(0, n)) for n in (40, 40, 20, 41, 70)] == [3, 0, 0, 1, 3]
    assert sum(map(sum, steps)) == 70


def test_a_batch_computes_a_shared_prefix_once_from_an_empty_cache(serve, model, steps):
    prompts = [[*text(0, 150), n, *text(n, 3 * n)] for n in range(1, 6)] + [text(9, 10)]
    results = serve(max_step_tokens=64).generate_batch(prompts, 6, ignore_eos=True)
    assert sum(map(sum, steps)) == sum(map(len, prompts)) - 4 * 150 + 6 * 5
    assert max(map(sum, steps)) == 64
    assert max(map(len, steps)) == 6
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_stock(model, prompt, result)


def test_the_least_recently_used_text_is_evicted(serve):
    engine = serve(chunk_size=10, max_cache_bytes=100 * TOKEN_BYTES, eviction="lru")
    engine.warm(text(0, 40))
    engine.warm(text(1, 40))
    engine.generate(text(0, 40), 1)
    engine.warm(text(2, 40))
    assert engine.cache_stats()["hot_memory_mb"] * 1e6 == pytest.approx(100 * TOKEN_BYTES)
    assert engine.warm(text(0, 40)) == 0
    assert engine.generate(text(1, 40), 1).cached_tokens == 20


def test_max_chunks_keeps_the_start_of_a_longer_text(serve, model):
    engine = serve(chunk_size=10, max_chunks=3)
    assert engine.warm(text(0, 100)) == 3
    result = engine.generate(text(0, 100), 4)
    assert (result.cached_tokens, engine.cache_stats()["hot_chunks"]) == (30, 3)
    assert_as_stock(model, text(0, 100), result)


def test_a_request_larger_than_the_pool_is_refused_with_the_size_that_works(serve, model):
    engine = serve(max_cache_bytes=100 * TOKEN_BYTES)
    engine.warm(text(0, 50))
    with pytest.raises(BudgetError, match=f"101 tokens.* 100;.* {101 * TOKEN_BYTES}"):
        engine.generate(text(0, 92), 10)
    prompts = [text(0, 91), text(1, 91), text(0, 91)]  # each fills the pool, so they take turns
    results = engine.generate_batch(prompts, 10, ignore_eos=True)
    assert results[0].cached_tokens == 50
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_stock(model, prompt, result)


def test_stats_count_requests_by_outcome(serve):
    engine = serve()
    for prompt in (text(0, 200), text(0, 200), text(0, 200), [1, *text(0, 200)]):
        engine.generate(prompt, 1)
    stats = engine.cache_stats()
    assert [stats[n] for n in ("cache_misses", "cache_hits", "approximate_hits")] == [1, 2, 1]
    assert (stats["hit_rate"], stats["exact_hit_rate"]) == (0.75, 0.5)
    engine.reset_cache()
    assert engine.cache_stats()["hot_chunks"] == engine.cache_stats()["hit_rate"] == 0
    assert engine.generate(text(0, 200), 1).cached_tokens == 0


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_verify_correctness_leaves_no_trace_and_can_fail(serve, monkeypatch, dtype):
    engine, store = serve(dtype=dtype), KVCacheManager.store
    before = engine.cache_stats()
    assert engine.verify_correctness() is True
    assert engine.cache_stats() == before

    def store_damaged(cache, kv, *policies):
        cache.storage.kv[:, 1, :, kv.slots] = 0
        return store(cache, kv, *policies)

    monkeypatch.setattr(KVCacheManager, "store", store_damaged)
    assert engine.verify_correctness() is False


def test_a_long_prompt_does_not_hold_up_a_short_one(serve, steps):
    serve(max_step_tokens=64).generate_batch([text(0, 300), text(1, 300), text(2, 5)], 2)
    assert steps[:2] == [[59, 5], [63, 1]]


def test_weights_changed_by_their_owner_are_noticed(serve):
    model = tiny_model()
    engine = serve(model)
    engine.warm(text(0, 50))
    model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(ModelError, match="weights have changed"):
        engine.generate(text(0, 50))
