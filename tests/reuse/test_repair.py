import random
from unittest.mock import ANY

import pytest
import torch

from kvboost import OptionError, RecomputeStrategy, TokenKind
from kvboost.bench.prose import passages
from kvboost.sampling.divergence import divergence
from tests.models import (
    FAMILIES,
    assert_as_stock,
    real_model,
    real_tokenizer,
    stock_logits,
    text,
    tiny_model,
)

A, B, C = text(1, 100), text(2, 110), text(3, 90)
HEADER, QUESTION = [1, 2, 3, 4, 5], text(4, 20)


def positions(result, *kinds):
    return {p for span in result.spans if span.kind in kinds for p in range(span.start, span.end)}


@pytest.mark.parametrize("step", [512, 9])
@pytest.mark.parametrize("family", FAMILIES)
def test_repairing_everything_gives_the_full_prefill(serve, family, step):
    model, prompt = tiny_model(family), [*HEADER, *C, 6, 7, *A, *QUESTION]
    engine = serve(model, recompute_ratio=1, max_step_tokens=step)
    engine.warm(A + B + C)
    result = engine.generate(prompt, 8)
    assert (result.repaired_tokens, result.moved_tokens, result.exact) == (190, 0, True)
    assert_as_stock(model, prompt, result)


def test_repairing_everything_gives_the_full_prefill_on_a_real_model(serve_real):
    engine, (a, b) = serve_real(recompute_ratio=1), passages(real_tokenizer(), 2)
    engine.warm(f"{a}\n{b}")
    prompt = real_tokenizer().encode(f"Notes: {b}\n{a}\nIn short,")
    result = engine.generate(prompt, 8)
    assert result.repaired_tokens > 370
    assert_as_stock(real_model(), prompt, result)


@pytest.mark.parametrize(
    "prompt",
    [
        [*HEADER, *C, 6, *A, *QUESTION],
        [*HEADER, *B, *B, *QUESTION],
        [*HEADER, *[7] * 400, *QUESTION],
        [*C, *text(8, 90), *B],
    ],
    ids=["shuffled", "one passage twice", "a run of one token", "moved text at both ends"],
)
@pytest.mark.parametrize("strategy", RecomputeStrategy)
def test_moved_kv_is_right_where_context_cannot_change_it(serve, prompt, strategy):
    """In a model of one layer KV depends on token and position alone, so moving loses nothing."""
    model = tiny_model(num_hidden_layers=1)
    engine = serve(model, recompute_strategy=strategy, chunk_size=32)
    engine.warm(A + B + [7] * 150)
    engine.warm(C, position_offset=500)
    result = engine.generate(prompt, 8)
    assert result.moved_tokens > 140
    assert_as_stock(model, prompt, result)


def test_the_scoring_pass_picks_what_the_stock_model_attends_to(serve):
    model, prompt = tiny_model(num_hidden_layers=1), [*HEADER, *B, *A, *QUESTION]
    engine = serve(model, recompute_overlap=0, max_step_tokens=16)
    engine.warm(C + A + B)
    model.set_attn_implementation("eager")
    (weights,) = model(torch.tensor([prompt]), output_attentions=True).attentions
    expected = weights[0, :, -20:, 5:215].square().sum((0, 1)).topk(round(0.15 * 210)).indices + 5
    assert positions(engine.generate(prompt, 1), TokenKind.REPAIRED) == set(expected.tolist())


def test_the_counts_are_the_rows_that_ran(serve, steps):
    engine, prompt = serve(), [*HEADER, *B, *text(8, 70), *A, *QUESTION]
    engine.warm(C + A + B)
    steps.clear()
    result = engine.generate(prompt, 1)
    assert (result.repaired_tokens, result.moved_tokens, result.exact) == (32, 178, False)
    assert result.kv_reuse_ratio == result.cached_tokens / len(prompt) == 178 / 305
    assert steps == [[5 + 20], [ANY], [ANY], [20]]  # each span is corrected before what follows
    assert sum(map(sum, steps[1:])) == 32 + 70 + 20
    assert {5, 6, 185, 186} <= positions(result, TokenKind.REPAIRED)
    assert positions(result, *TokenKind) == set(range(len(prompt)))


def test_approximate_kv_never_passes_for_exact(serve, model):
    engine, prompt = serve(), [*HEADER, *B, *A, *QUESTION]
    engine.warm(A + B)
    first = engine.generate(prompt, 6, ignore_eos=True)
    longer = prompt + first.token_ids + [9]
    result = engine.generate(longer, 6, "prefix_cache")
    assert result.exact
    assert result.cached_tokens == min(positions(first, TokenKind.MOVED))
    assert_as_stock(model, longer, result)
    assert engine.generate(prompt, 1).exact  # now that an exact reading exists


@pytest.mark.parametrize("chunk_size", [7, 47, 128])
def test_a_follow_up_continues_but_another_question_is_repaired_anew(serve, chunk_size):
    engine, prompt = serve(chunk_size=chunk_size), [*HEADER, *B, *A, *QUESTION]
    engine.warm(A + B)
    first = engine.generate(prompt, 6, ignore_eos=True)
    again = engine.generate(prompt, 6, ignore_eos=True)
    assert (again.token_ids, again.cached_tokens, again.exact) == (first.token_ids, 234, False)
    follow_up = engine.generate(prompt + first.token_ids + [9], 1)
    assert (follow_up.cached_tokens, follow_up.repaired_tokens) == (240, 0)
    assert not follow_up.exact
    assert engine.generate([*prompt[:-1], 9], 1).repaired_tokens > 20


def test_new_text_after_moved_text_can_be_moved_but_copies_cannot(serve):
    engine = serve()
    engine.warm(A + B, position_offset=1)
    engine.generate([*HEADER, *A, *B, *C, *QUESTION], 1)
    cache = engine._client.core.cache
    for original in [c for c in cache.index if c.position % 128 == 1]:
        cache._drop(original)
    result = engine.generate([9, *B, *C, 9, *text(8, 19)], 1)
    assert positions(result, TokenKind.MOVED, TokenKind.REPAIRED) == set(range(111, 201))


def test_text_warmed_at_an_offset_serves_only_as_moved(serve):
    engine = serve()
    assert engine.warm(A + B, position_offset=5) == 2
    result = engine.generate(A + B + QUESTION, 1)
    assert not positions(result, TokenKind.EXACT)
    assert result.moved_tokens > 170


def test_an_output_that_comes_back_changed_is_exact_then_moved(serve):
    engine = serve()
    reply = engine.generate(
        A, 150, do_sample=True, temperature=3, seed=0, ignore_eos=True
    ).token_ids
    result = engine.generate([*A, *reply[:10], 1, *reply[30:], *QUESTION], 1)
    assert positions(result, TokenKind.EXACT) == set(range(110))
    assert positions(result, TokenKind.MOVED, TokenKind.REPAIRED) >= set(range(111, 230))


def test_a_pool_too_small_for_originals_and_copies_prefills_exactly(serve, model):
    engine, prompt = serve(max_cache_bytes=300 * 768), [*HEADER, *B, *A, *QUESTION]
    engine.warm(A + B)
    assert_as_stock(model, prompt, engine.generate(prompt, 4))


@pytest.mark.parametrize("strategy", ["auto", "selective", "cacheblend"])
def test_repair_is_the_same_alone_in_a_batch_and_in_small_steps(serve, strategy):
    prompt, logits = [*HEADER, *B, *A, *QUESTION], []
    for step, others in [(512, []), (11, []), (64, [text(8, 77), [9, *A, *B, 9]])]:
        engine = serve(dtype=None, max_step_tokens=step, recompute_strategy=strategy)
        engine.warm(A + B)
        logits.append(engine.generate_batch([*others, prompt], 1)[-1].first_token_logits)
    assert torch.equal(logits[0], logits[1])
    assert torch.equal(logits[0], logits[2])


def test_a_timestamp_on_top_of_a_system_prompt_costs_little(serve_real):
    engine, rules = serve_real(dtype=None), " ".join(passages(real_tokenizer(), 3))

    def ask(stamp):
        system = {"role": "system", "content": f"{stamp}\n{rules}"}
        return engine.generate([system, {"role": "user", "content": "Sum it up."}], 1)

    ask("Sent at 9:05.")
    result = ask("Sent at 11:47 on Friday.")
    assert (result.exact, result.spans[0].kind) == (False, TokenKind.EXACT)
    assert result.kv_reuse_ratio > 0.78


def test_shuffled_passages_are_found_and_repair_beats_rotation_alone(serve_real):
    tokenizer, chance = real_tokenizer(), random.Random(0)
    engines = {name: serve_real(dtype=None, recompute_strategy=name) for name in ("auto", "none")}
    texts, losses = passages(tokenizer, 6), dict.fromkeys(engines, 0.0)
    for engine in engines.values():
        engine.warm("\n\n".join(texts))
    for asked in texts:
        chosen = chance.sample(texts, 6)
        quote = " ".join(asked.split()[40:48])
        prompt = "\n\n".join(["Read this.", *chosen, f"To repeat: {quote}"])
        full = stock_logits(real_model(), tokenizer.encode(prompt))[0]
        for name, engine in engines.items():
            result = engine.generate(prompt, 1)
            losses[name] += divergence(full, result.first_token_logits)
            found = result.cached_tokens + result.repaired_tokens
            assert found >= 0.95 * sum(len(tokenizer.encode(each)) for each in chosen)
            assert result.kv_reuse_ratio >= 0.75
    assert losses["auto"] <= 0.6 * losses["none"]


def test_a_warmed_passage_needs_less_repair_than_text_that_was_cached_alone(serve):
    engine, passage = serve(), "".join(random.Random(0).choices("abcdefgh", k=200))
    engine.warm(passage, cache_salt="alone")
    engine.warm(passage, cache_salt="passage", passage=True)
    prompt = "-" * 150 + passage + "?" * 20
    repaired = [engine.explain(prompt, cache_salt=x).repaired_tokens for x in ("alone", "passage")]
    assert repaired == [60, 30]
    assert engine.explain(passage, mode="prefix_cache", cache_salt="passage").cached_tokens == 1


def test_a_chat_is_no_passage(serve):
    with pytest.raises(OptionError, match="passage needs a text"):
        serve().warm([{"role": "user", "content": "Hi"}], passage=True)
