import random

import pytest

from kvboost import OptionError, PromptError
from kvboost.bench.prose import passages
from tests.models import real_tokenizer, text


def test_audit_flags_rotation_alone_on_shuffled_passages_and_passes_prefix_cache(serve_real):
    engine = serve_real(dtype=None, recompute_strategy="none")
    chance, texts = random.Random(0), passages(real_tokenizer(), 3)
    prompts = [
        "\n\n".join([f"{n}.", *chance.sample(texts, 3), "In short, the first passage says that"])
        for n in range(4)
    ]
    audit = engine.audit(prompts, 16)
    lossless, audited, *tried = audit.replays
    assert (audit.passed, audit.audited, audited.recompute_strategy) == (False, audited, "none")
    assert (lossless.mode, lossless.passed, lossless.changed) == ("prefix_cache", True, 0)
    assert (tried[0].recompute_strategy, tried[0].recompute_ratio) == ("auto", 0.15)
    assert audit.recommended.passed
    worst = audited.worst()[0]
    assert worst.full_text == engine.generate(prompts[worst.prompt], 16, "baseline").output_text
    assert worst.reused_text != worst.full_text
    assert [each.exact for each in audited.comparisons] == [True, False, False, False]


def test_audit_neither_uses_nor_leaves_anything_in_the_cache(serve):
    engine = serve(heal=True)
    engine.warm(text(0, 200))
    before = engine.cache_stats()
    audit = engine.audit([text(0, 200), text(0, 200), [1, *text(0, 200)]], 4)
    assert engine.cache_stats() == before
    assert [round(each.kv_reuse_ratio) for each in audit.audited.comparisons] == [0, 1, 1]
    assert engine.audit([text(0, 200)] * 2, 4, "prefix_cache").passed


def test_moved_text_is_not_recommended_where_none_was_moved(serve):
    audit = serve().audit([text(0, 200), text(0, 210)], 4)
    assert (audit.passed, audit.recommended.mode) == (True, "prefix_cache")
    assert audit.audited.approximate == 0


def test_exact_prompts_do_not_hide_the_loss_of_an_approximate_one(serve):
    a, b = text(0, 100), text(1, 100)
    audit = serve(recompute_strategy="none").audit([a + b] * 9 + [[1, *b, *a, 2]], 8)
    last = audit.audited.comparisons[-1]
    assert (audit.passed, audit.audited.approximate, audit.audited.changed) == (False, 1, 1)
    assert audit.audited.divergence == last.divergence


def test_bad_input_is_refused_before_any_replay(serve, steps):
    engine = serve()
    for error, message, arguments in [
        (PromptError, "no prompts", {"prompts": []}),
        (PromptError, r"prompts\[1\]", {"prompts": ["a", ""]}),
        (OptionError, "baseline", {"prompts": ["a"], "mode": "baseline"}),
        (OptionError, "tolerance", {"prompts": ["a"], "tolerance": 2}),
    ]:
        with pytest.raises(error, match=message):
            engine.audit(**arguments)
    assert not steps
