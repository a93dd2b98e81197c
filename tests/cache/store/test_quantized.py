import pytest
import torch

from kvboost.cache.store.codec import Codec
from tests.models import text, tiny_model


@pytest.mark.parametrize("mode", ["prefix_cache", "chunk_kv_reuse"])
@pytest.mark.parametrize(("bits", "least", "most"), [(8, 1e-4, 0.1), (4, 0.05, 1.5)])
def test_quantized_kv_is_used_and_never_passes_for_exact(serve, lasting, bits, least, most, mode):
    with serve(kv_cache_bits=bits, **lasting) as first:
        first.warm(text(0, 200))
        assert first.generate(text(0, 201), 1, mode).exact  # the pool's own is not quantized
    engine = serve(kv_cache_bits=bits, **lasting)
    assert not engine.explain(text(0, 210), 1, mode).exact
    result, full = (engine.generate(text(0, 210), 1, each) for each in (mode, "baseline"))
    assert (result.cached_tokens, result.moved_tokens, result.exact) == (201, 0, False)
    assert least < (result.first_token_logits - full.first_token_logits).abs().max() < most
    assert engine.cache_stats()["approximate_hits"] == 1


def test_what_was_computed_after_quantized_kv_is_not_exact_either(serve, tmp_path):
    with serve(kv_cache_bits=8, disk_cache_dir=tmp_path) as first:
        first.warm(text(0, 128))
    engine = serve(kv_cache_bits=8, disk_cache_dir=tmp_path)
    engine.generate(text(0, 300), 1)
    engine.flush()
    for path in tmp_path.rglob("*.kv"):
        path.unlink()
    cache = engine._client.core.cache
    cache._drop(next(chunk for chunk in cache.index if chunk.position == 0))
    assert engine.generate(text(0, 128), 1).exact
    result = engine.generate(text(0, 300), 1)
    assert (result.cached_tokens, result.exact) == (299, False)


@pytest.mark.parametrize("tier", ["disk", "pool"])
def test_a_conversation_grows_in_the_tier_and_no_token_is_quantized_twice(
    serve, tmp_path, monkeypatch, tier
):
    encode, encoded = Codec.encode, []

    def counted(codec, kv, position):
        encoded.extend(range(position, position + kv.shape[3]))
        return encode(codec, kv, position)

    monkeypatch.setattr(Codec, "encode", counted)
    options = {"kv_cache_bits": 4, "chunk_size": 64} | (
        {"disk_cache_dir": tmp_path} if tier == "disk" else {}
    )
    engine, prompt, found = serve(**options), [], []
    for turn in range(5):
        prompt = [
            *prompt[:-3],
            *(token + turn for token in range(50)),
        ]  # it diverges within a chunk
        found.append(engine.generate(prompt, 1, "prefix_cache").cached_tokens)
        if tier == "disk":
            engine.close()
            engine = serve(**options)
            continue
        with engine._client.between_steps() as core:
            for chunk in list(core.cache.index):
                core.cache._evict(chunk, demote=True)
    assert found == [0, 47, 94, 141, 188]
    assert len(encoded) == 5 * 50


@pytest.mark.parametrize(("bits", "gain"), [(16, 1), (8, 1.75), (4, 3)])
def test_one_budget_holds_more_tokens_with_fewer_bits(serve, bits, gain):
    model, slots = tiny_model(head_dim=64, num_hidden_layers=1, num_key_value_heads=4), 4096
    engine = serve(model, dtype=None, kv_cache_bits=bits, max_cache_bytes=slots * 1024)
    for seed in range(110):
        engine.warm(text(seed, 128))
    stats = engine.cache_stats()
    held = 128 * stats["hot_chunks"] + sum(tier["tokens"] for tier in stats["tiers"].values())
    assert stats["total_slots"] == slots
    assert held >= gain * slots
    assert engine.explain(text(109 - int(gain * 30), 128), 1).cached_tokens == 127


def test_a_few_shared_tokens_are_not_worth_a_load_nor_the_loss_of_exactness(serve, tmp_path):
    with serve(kv_cache_bits=4, disk_cache_dir=tmp_path) as first:
        first.warm(text(0, 100))
    result = serve(kv_cache_bits=4, disk_cache_dir=tmp_path).generate(text(0, 7) + text(1, 50), 1)
    assert (result.cached_tokens, result.exact) == (0, True)


def test_verify_correctness_goes_through_the_quantized_path(serve, serve_real, monkeypatch):
    assert serve_real(kv_cache_bits=8, dtype=None).verify_correctness(8)
    decode = Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda *args: -decode(*args))
    assert [serve(kv_cache_bits=bits).verify_correctness() for bits in (16, 8)] == [True, False]


def test_moved_text_comes_from_a_quantized_tier(serve, tmp_path):
    with serve(kv_cache_bits=8, disk_cache_dir=tmp_path, recompute_strategy="none") as first:
        first.warm(text(0, 300))
        first.flush()
        second = serve(kv_cache_bits=8, disk_cache_dir=tmp_path, recompute_strategy="none")
        results = [each.generate([5, *text(0, 300)[100:]], 1) for each in (second, first)]
    assert results[0].moved_tokens == results[1].moved_tokens > 180
    torch.testing.assert_close(*(each.first_token_logits for each in results), atol=0.1, rtol=0)
