import copy
import random
from statistics import fmean

import pytest

from kvboost import ModelError, OptionError, PromptError
from kvboost.bench.prose import passages
from kvboost.sampling.divergence import divergence
from tests.models import real_tokenizer, stock_logits, text, tiny_model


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


def test_the_reply_divergence_is_the_stock_models_and_a_warmed_corpus_is_moved(serve, model):
    engine, corpus = serve(recompute_strategy="none"), text(0, 150)
    prompt, rounded = text(1, 9) + corpus + text(2, 20), copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.copy_((weight * 32).round() / 32)
    audit = engine.audit([prompt, text(3, 30)], 6, warm=[corpus], quantized=serve(rounded))
    moved, cold = audit.audited.comparisons
    assert (moved.exact, cold.exact, cold.same_top_token) == (False, True, 1)
    assert audit.audited.reply_divergence == moved.reply_divergence > 1e-3 > cold.reply_divergence

    reply = engine.generate(prompt, 6, "baseline").token_ids
    full, theirs = (stock_logits(x, prompt + reply[:-1], len(reply)) for x in (model, rounded))
    expected = fmean(map(divergence, full, theirs))
    assert audit.quantized.reply_divergence == pytest.approx(expected, rel=0.01)
    assert audit.quantized.same_top_token == fmean((full.argmax(1) == theirs.argmax(1)).tolist())
    engine.warm(corpus)
    ours = [engine.generate(prompt + reply[:n], 1).first_token_logits for n in range(len(reply))]
    assert moved.reply_divergence == pytest.approx(fmean(map(divergence, full, ours)), rel=0.01)


def test_the_whole_reply_decides_and_the_first_token_does_not(serve, monkeypatch):
    engine, prompts = serve(), [text(0, 150), text(1, 9) + text(0, 150) + text(2, 20)]
    loss = engine.audit(prompts, 8, tolerance=1).audited.reply_divergence
    monkeypatch.setattr("kvboost.api.audit.divergence", lambda *_: 100.0)
    for limit, passed in (1.01 * loss, True), (0.99 * loss, False):
        monkeypatch.setattr("kvboost.api.audit.MAX_DIVERGENCE", limit)
        assert engine.audit(prompts, 8, tolerance=1).passed == passed


def test_bad_input_is_refused_before_any_replay(serve, steps):
    engine = serve()
    for error, message, arguments in [
        (PromptError, "no prompts", {"prompts": []}),
        (PromptError, r"prompts\[1\]", {"prompts": ["a", ""]}),
        (OptionError, "baseline", {"prompts": ["a"], "mode": "baseline"}),
        (OptionError, "tolerance", {"prompts": ["a"], "tolerance": 2}),
        (PromptError, "list of texts", {"prompts": ["a"], "warm": "text"}),
        (PromptError, "empty", {"prompts": ["a"], "warm": [""]}),
        (OptionError, "must be an engine", {"prompts": ["a"], "quantized": "m.gguf"}),
        (
            ModelError,
            "vocabulary",
            {"prompts": ["a"], "quantized": serve(tiny_model(vocab_size=300))},
        ),
    ]:
        with pytest.raises(error, match=message):
            engine.audit(**arguments)
    assert not steps
