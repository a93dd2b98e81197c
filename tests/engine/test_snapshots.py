import random

import pytest

from kvboost import OptionError
from scripts.small_models import small_model
from tests.models import EOS, assert_as_stock, assert_no_leak, text


@pytest.fixture(scope="module", params=["lfm2", "jamba"])
def hybrid(request):
    """One with its state in the pool, and one on the Hugging Face fallback."""
    return small_model(request.param)


def test_a_prefix_serves_up_to_the_end_of_a_chunk_or_a_message(serve, hybrid):
    engine, chat = serve(hybrid, strict=False, chunk_size=32), [*text(0, 45), EOS, *text(1, 40)]
    engine.warm(chat)
    for shared, reused in ((31, 0), (40, 32), (50, 46), (70, 64), (85, 85), (86, 86)):
        prompt = chat[:shared] + text(shared, 3)
        assert engine.explain(prompt).cached_tokens == reused
        assert_as_stock(hybrid, prompt, result := engine.generate(prompt, 2))
        assert result.cached_tokens == reused
    assert engine.generate(chat, 1, cache_salt="other").cached_tokens == 0


def test_a_snapshot_is_kept_for_text_whose_kv_was_there_already(serve, hybrid):
    engine = serve(hybrid, strict=False)
    engine.warm(text(0, 100))
    assert [engine.generate(text(0, 60), 1).cached_tokens for _ in range(2)] == [0, 59]


def test_snapshots_go_with_their_text(serve, hybrid, skip_ahead):
    engine = serve(hybrid, strict=False)
    engine.warm(text(0, 200), ttl=10)
    assert engine.cache_stats()["snapshots"] == 3
    skip_ahead(11)
    assert engine.cache_stats()["snapshots"] == engine.cache_stats()["cached_slots"] == 0


@pytest.mark.parametrize("family", ["lfm2", "mamba"])
def test_a_tight_pool_holds_its_budget_and_its_answers(serve, family):
    model, chance, hits = small_model(family), random.Random(0), 0
    size = serve(model, strict=False).support.bytes_per_token
    engine = serve(model, strict=False, chunk_size=16, max_cache_bytes=260 * size)
    for turn in range(8):
        prompts = [
            text(chance.randrange(2), chance.randrange(20, 70)) + text(turn, 3) for _ in range(3)
        ]
        for prompt, result in zip(prompts, engine.generate_batch(prompts, 4), strict=True):
            assert_as_stock(model, prompt, result)
            hits += result.cached_tokens > 0
        assert_no_leak(engine)
    assert hits
    assert engine.cache_stats()["evictions"]


def test_a_pin_holds_its_snapshots(serve, hybrid):
    size = serve(hybrid, strict=False).support.bytes_per_token
    engine = serve(hybrid, strict=False, max_cache_bytes=400 * size)
    engine.warm(text(0, 100), pin=True)
    stats = engine.cache_stats()
    engine.generate(text(1, stats["total_slots"] - stats["pinned_slots"]), 1)
    assert engine.generate(text(0, 101), 1).cached_tokens == 100


def test_a_preempted_sequence_resumes_from_its_snapshot(serve, hybrid, steps):
    engine = serve(hybrid, strict=False)
    next(stream := engine.stream(text(0, 20), 30, ignore_eos=True))
    with engine._client.between_steps() as core:
        for _ in range(9):
            core.step()
        core.scheduler._preempt(*core.scheduler.running.values())
    steps.clear()
    list(stream)
    assert_as_stock(hybrid, text(0, 20), stream.result)
    assert max(steps) == [1]


def test_tiers_are_refused_for_snapshots_of_the_fallback(serve, tmp_path):
    with pytest.raises(OptionError, match="disk_cache_dir cannot serve a mamba model"):
        serve(small_model("mamba"), disk_cache_dir=tmp_path)


@pytest.mark.parametrize("family", ["bloom", "gemma3_text"])
@pytest.mark.parametrize("bits", [16, 8])
def test_other_models_come_back_from_disk(serve, tmp_path, family, bits):
    model, options = small_model(family), {"disk_cache_dir": tmp_path, "kv_cache_bits": bits}
    with serve(model, strict=False, **options) as engine:
        first = engine.generate(text(0, 150), 1).first_token_logits
    result = serve(model, strict=False, **options).generate(text(0, 150), 1)
    assert result.cached_tokens == 149
    assert (result.first_token_logits - first).abs().max() < (1e-4 if bits == 16 else 0.1)
