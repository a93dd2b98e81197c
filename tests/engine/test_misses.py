"""Why a prompt was not an exact hit."""

import pytest

from kvboost import MissReason
from tests.adapters import save_adapter
from tests.models import text

DOCUMENT, QUESTION = text(1, 200), text(2, 20)


def reason(engine, prompt, **keywords):
    told = engine.explain(prompt, 1, **keywords).reason
    assert engine.generate(prompt, 1, **keywords).miss_reason is told
    return told


@pytest.mark.parametrize(
    ("prompt", "keywords", "expected"),
    [
        (DOCUMENT, {}, None),
        (text(3, 200), {}, "never_seen"),
        (DOCUMENT + text(3, 100), {}, "never_seen"),
        (DOCUMENT[:100] + text(3, 100), {}, "diverged"),
        (DOCUMENT[:128] + text(3, 100), {}, "diverged"),
        ([7, *DOCUMENT, *QUESTION], {}, "diverged"),
        ([7, *DOCUMENT, *QUESTION], {"mode": "prefix_cache"}, "other_setting"),
        (text(3, 300) + DOCUMENT[:60] + text(4, 100), {}, "not_worth_moving"),
        (DOCUMENT, {"mode": "baseline"}, "cache_off"),
        (DOCUMENT, {"cache_salt": "another tenant"}, "never_seen"),
    ],
)
def test_a_reason_follows_from_what_is_cached(serve, prompt, keywords, expected):
    engine = serve()
    engine.warm(DOCUMENT)
    assert reason(engine, prompt, **keywords) == expected


@pytest.mark.parametrize("shared", [False, True])
def test_evicted_and_expired_text_is_told_only_to_those_who_could_have_used_it(
    serve, skip_ahead, shared
):
    engine = serve(max_cache_bytes=768 * 420, eviction="lru")
    for seed in range(3):
        engine.warm(text(seed, 200), shared=shared, ttl=60 if seed == 2 else None)
    skip_ahead(61)
    for salt, may_know in (None, True), ("other", shared):
        reasons = [engine.explain([7, *text(n, 200)], 1, cache_salt=salt).reason for n in (0, 2)]
        assert reasons == (["evicted", "expired"] if may_know else ["never_seen"] * 2)
    engine.reset_cache()
    assert engine.explain(text(0, 200), 1).reason == "never_seen"


def test_a_tier_that_is_down_is_named(serve, valkey):
    engine = serve(remote_cache=valkey.emptied().url)
    with valkey.down():
        assert engine.generate(DOCUMENT, 1).miss_reason is MissReason.TIER_DOWN
        engine.flush()


def test_the_token_hit_rate_is_cached_tokens_over_prompt_tokens(serve):
    engine = serve()
    assert engine.cache_stats()["token_hit_rate"] == 0
    for _ in range(2):
        engine.generate(DOCUMENT, 1)
    assert engine.cache_stats()["token_hit_rate"] == 199 / 400


def test_text_under_another_adapter_is_named_only_to_its_own_tenant(serve, model, tmp_path):
    engine = serve()
    save_adapter(model, tmp_path)
    engine.load_adapter("a", tmp_path)
    engine.warm(DOCUMENT, cache_salt="mine")
    reasons = [reason(engine, DOCUMENT, adapter="a", cache_salt=x) for x in ("theirs", "mine")]
    assert reasons == ["never_seen", "other_setting"]
