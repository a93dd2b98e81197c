import random

import pytest

from kvboost import Fork, RecomputeStrategy
from kvboost.bench.prose import passages
from tests.models import real_tokenizer, text, tiny_model

COUNTS = "prompt_tokens cached_tokens kv_reuse_ratio moved_tokens repaired_tokens exact".split()  # noqa: SIM905


@pytest.fixture
def with_real_tokens(serve):
    """What `explain` says depends on how text is tokenized, and not on what the model knows."""
    return serve(tiny_model(vocab_size=len(real_tokenizer())), real_tokenizer(), dtype=None)


def state(engine):
    order = engine._client.core.cache.index._eviction_queue
    return engine.cache_stats(), dict(order._entries)


@pytest.mark.parametrize("slots", [620, 100_000])
@pytest.mark.parametrize("strategy", RecomputeStrategy)
def test_explain_foretells_generate_and_changes_nothing(serve, strategy, slots):
    engine = serve(recompute_strategy=strategy, max_cache_bytes=768 * slots, chunk_size=16)
    chance, pieces, prompt, seen = random.Random(0), [text(n, 70) for n in range(5)], [], set()
    for _ in range(30):
        fresh = [token for piece in chance.sample(pieces, 3) for token in piece]
        prompt = chance.choice([fresh, fresh, [*prompt, 1, 2]])
        mode = chance.choice(["chunk_kv_reuse"] * 5 + ["prefix_cache", "baseline"])
        before, told = state(engine), engine.explain(prompt, 2, mode)
        assert state(engine) == before
        result = engine.generate(prompt, 2, mode)
        assert [getattr(told, name) for name in COUNTS] == [
            getattr(result, name) for name in COUNTS
        ]
        assert (told.spans == result.spans) == told.repairs_located
        seen.add((told.exact, told.repairs_located))
    assert (False, slots > 1000 or strategy == "none") in seen or strategy == "selective"


def test_explain_points_at_a_timestamp_and_moving_it_saves_what_it_says(with_real_tokens):
    engine, rules = with_real_tokens, " ".join(passages(real_tokenizer(), 2))
    engine.generate(f"Time: Monday noon\n{rules}", 1)
    prompt = f"Time: 世界 Friday evening\n{rules}"
    told = engine.explain(prompt)
    assert "".join(told.texts) == prompt
    fork = told.fork
    assert (fork.position, fork.before) == (2, "Time:")
    assert (fork.prompt_text, fork.cached_text) == (" 世界 Friday evening", " Monday noon")

    engine.warm(f"Time:\n{rules} Monday noon")
    better = engine.generate(f"Time:\n{rules} 世界 Friday evening", 1)
    assert better.exact
    assert better.cached_tokens == fork.position + fork.exact_if_moved_to_end
    assert better.cached_tokens - told.cached_tokens == fork.rows_saved_if_moved_to_end


def test_a_fork_shows_both_versions_and_nothing_of_other_namespaces(serve):
    engine = serve(chunk_size=8)
    engine.warm("the cat sat on the mat")
    assert engine.explain("the cat ran").fork == Fork(9, "<s>the cat ", "ran", "sat on the m")
    assert engine.explain("the cat sat on the mat!").fork.cached_text == ""
    assert engine.explain("the cat").fork is None
    assert engine.explain("the cat ran", cache_salt="other").fork is None


def test_text_that_is_found_but_not_worth_moving_is_counted(serve):
    engine, passage = serve(), text(0, 100)
    engine.warm(passage)
    lost, alone = [*text(1, 300), *passage, *text(2, 300)], [*text(1, 20), *passage, *text(2, 30)]
    assert (engine.explain(lost).cached_tokens, engine.explain(lost).declined_tokens) == (0, 100)
    assert engine.explain(alone).moved_tokens > engine.explain(alone).declined_tokens == 0
    assert engine.explain(lost, mode="prefix_cache").declined_tokens == 0
    engine.generate(alone, 1)
    assert engine.explain(alone).declined_tokens == 0  # its last token is read in any case


def test_a_chat_templates_opening_is_not_advised_to_move(with_real_tokens):
    engine, (rules,) = with_real_tokens, passages(real_tokenizer(), 1)
    engine.warm(f"Rules\n{rules}")
    assert engine.explain(f"Today: Rules\n{rules}").fork.exact_if_moved_to_end > 150
    fork = engine.explain([{"role": "user", "content": f"Rules\n{rules}"}]).fork
    assert fork.prompt_text.startswith("<|im_start|>")
    assert fork.exact_if_moved_to_end == fork.rows_saved_if_moved_to_end == 0
