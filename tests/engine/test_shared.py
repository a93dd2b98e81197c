"""Shared text serves every namespace, and nothing else passes between them."""

import random

import pytest

from kvboost import OptionError, TokenKind
from tests.models import assert_as_stock, text

SYSTEM, PASSAGE, QUESTION = text(1, 140), text(2, 150), text(3, 20)


def found(result):
    return {p for x in result.spans if x.kind is not TokenKind.NEW for p in range(x.start, x.end)}


def test_every_salt_reuses_shared_text_exactly_and_moved_from_one_copy(serve, model):
    engine = serve()
    engine.warm(SYSTEM, shared=True)
    engine.warm(PASSAGE, shared=True)
    for number, salt in enumerate([None, "a", "b"], 1):
        result = engine.generate(SYSTEM + QUESTION, 1, cache_salt=salt)
        assert (result.cached_tokens, result.exact) == (140, True)
        assert_as_stock(model, SYSTEM + QUESTION, result)
        assert engine.cache_stats()["cached_slots"] == 290 + 20 * number
    assert found(engine.generate(SYSTEM + PASSAGE + QUESTION, 1, cache_salt="c")) == {*range(290)}


def test_a_prompt_may_move_both_its_own_and_shared_text(serve):
    engine, own = serve(), text(4, 100)
    engine.warm(PASSAGE, shared=True)
    engine.warm(own + PASSAGE[:40], cache_salt="a")
    result = engine.generate([9, *own, *PASSAGE, *QUESTION], 1, cache_salt="a")
    assert found(result) == {*range(1, 251)}


def test_shared_text_is_loaded_once_from_a_tier_for_all(serve, lasting):
    with serve(**lasting) as first:
        first.warm(SYSTEM, shared=True)
        first.warm(PASSAGE, shared=True, passage=True)
    engine = serve(**lasting)
    for salt in "ab":
        result = engine.generate(SYSTEM + PASSAGE + QUESTION, 1, cache_salt=salt)
        assert found(result) == {*range(290)}
    (tier,) = engine.cache_stats()["tiers"].values()
    assert tier["loaded_tokens"] <= 140 + 150 + 128


def test_shared_text_takes_no_salt_and_no_salt_can_name_it(serve):
    engine = serve()
    with pytest.raises(OptionError, match="no cache_salt"):
        engine.warm(SYSTEM, shared=True, cache_salt="a")
    engine.warm(SYSTEM, cache_salt="shared:")
    assert engine.explain(SYSTEM).cached_tokens == 0


@pytest.mark.parametrize("seed", range(2))
def test_no_request_hits_or_is_told_of_another_tenants_text(serve, lasting, seed):
    """Tenants draw on one set of pieces, so that a leak would be a hit."""
    rng, pieces = random.Random(seed), [[10 + n, *text(n, 59)] for n in range(12)]
    options = {"max_cache_bytes": 768 * 500, "max_host_bytes": 768 * 300, "chunk_size": 32}
    engines = [serve(**options, **lasting) for _ in "ab"]
    seen, shared, hits = {salt: set() for salt in (None, "a", "b", "c")}, set(), [0, 0]
    for _ in range(90):
        engine, salt = engines[which := rng.randrange(2)], rng.choice([*seen])
        chosen = rng.sample(range(len(pieces)), rng.randint(1, 2))
        prompt = [token for number in chosen for token in pieces[number]]
        if (roll := rng.random()) < 0.06:
            engine.close()
            engines[which] = serve(**options, **lasting)
        elif roll < 0.12:
            engine.warm(pieces[chosen[0]], shared=True)
            shared.add(chosen[0])
        else:
            result = engine.generate([*prompt, *[5] * 16], 1, cache_salt=salt)
            reused = {chosen[at // 60] for at in found(result) if at < len(prompt)}
            assert reused <= seen[salt] | shared
            assert (seen[salt] | shared) & {*chosen} or result.miss_reason == "never_seen"
            hits = [hits[0] + len(reused & seen[salt]), hits[1] + len(reused - seen[salt])]
            seen[salt] |= {*chosen}
            engine.flush()
    assert min(hits) > 0


def test_use_by_a_tenant_keeps_shared_text_in_the_pool(serve):
    engine = serve(max_cache_bytes=768 * 600, eviction="lru")
    engine.warm(SYSTEM, shared=True)
    for seed in range(10, 20):
        engine.generate(SYSTEM + text(seed, 150), 1, cache_salt="a")
    assert engine.explain(SYSTEM, cache_salt="b").cached_tokens >= 128
