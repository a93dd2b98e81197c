import json
from collections import Counter

import numpy as np
import pytest
import torch

from kvboost import ModelError, OptionError
from kvboost.engine import factory
from kvboost.engine.speculation.ngram import propose_ngram
from tests.cache.test_paging import least_budget
from tests.model.test_families import phi3
from tests.models import (
    assert_as_stock,
    assert_no_leak,
    byte_tokenizer,
    stock_logits,
    text,
    tiny_model,
)


@pytest.fixture(autouse=True)
def line(costs, steps):
    """Rows cost nothing."""
    costs[:] = 1000, 0
    return costs


@pytest.fixture(scope="module")
def draft(tmp_path_factory, tokenizer):
    """Right about half of the time."""
    model, path = tiny_model(), tmp_path_factory.mktemp("draft")
    model.model.layers[2].mlp.down_proj.weight.mul_(0.5)
    model.save_pretrained(path), tokenizer.save_pretrained(path)
    return path


@pytest.fixture(params=["lookup", "draft", "auto"])
def drafting(request, draft):
    return {
        "speculation": request.param,
        "draft_model": None if request.param == "lookup" else draft,
    }


def counts(engine):
    return [engine.cache_stats()[f"{name}_tokens"] for name in ("accepted", "guessed")]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"do_sample": True, "seed": 3, "temperature": 0.3, "logprobs": 2},
        {"frequency_penalty": 0.1, "repetition_penalty": 1.05},
        {"json_schema": {"type": "array", "items": {"enum": ["abc", "abd"]}, "minItems": 5}},
    ],
)
def test_a_batch_gets_the_outputs_that_it_would_without(serve, drafting, keywords):
    prompts = [text(seed, 30) for seed in range(4)]
    plain, engine = serve(dtype=None, speculation="off"), serve(dtype=None, **drafting)
    expected = plain.generate_batch(prompts, 70, **keywords)
    for own, result in zip(expected, engine.generate_batch(prompts, 70, **keywords), strict=True):
        assert (own.token_ids, own.logprobs, own.finish_reason) == (
            result.token_ids,
            result.logprobs,
            result.finish_reason,
        )
    assert counts(plain) == [0, 0] < counts(engine)
    assert 0 < counts(engine)[0] < counts(engine)[1]
    assert "json_schema" not in keywords or json.loads(result.output_text)

    # No rejected row is in the cache, and every accepted one is.
    assert engine.cache_stats()["cached_slots"] == plain.cache_stats()["cached_slots"]
    following = prompts[-1] + result.token_ids + [5]
    ours, theirs = (x.generate(following, 1) for x in (engine, plain))
    assert torch.equal(ours.first_token_logits, theirs.first_token_logits)


def test_an_output_ends_among_its_draft_tokens(serve, model, steps):
    engine, prompt = serve(), text(2, 40)
    whole = engine.generate(prompt, 60, ignore_eos=True)
    assert_as_stock(model, prompt, whole)
    stop = whole.output_text[30:33]
    for keywords in ({"max_new_tokens": 23}, {"stop": stop}):
        expected = serve(speculation="off").generate(prompt, ignore_eos=True, **keywords)
        steps.clear()
        result = engine.generate(prompt, ignore_eos=True, **keywords)
        assert (result.output_text, result.token_ids) == (expected.output_text, expected.token_ids)
        assert len(steps) < len(result.token_ids) / 2


def test_cached_text_is_looked_up_only_in_its_own_namespace(serve, steps):
    engine, prompt, shaped = serve(), text(2, 40), {"repetition_penalty": 50, "ignore_eos": True}
    engine.generate(prompt, 50, cache_salt="a", **shaped)
    passes = []
    for keywords in (
        {"cache_salt": "b"},
        {"cache_salt": "a", "mode": "baseline"},
        {"cache_salt": "a"},
    ):
        steps.clear()
        engine.generate(prompt, 50, **keywords, **shaped)
        passes.append(len(steps))
    assert passes[2] < 10 < 45 < min(passes[:2])


def test_sampling_keeps_the_stock_models_distribution(serve, model, draft):
    engine, prompt, pairs = serve(dtype=None, draft_model=draft), text(0, 5), Counter()
    torch.manual_seed(0)
    for _ in range(6):
        results = engine.generate_batch([prompt] * 100, 3, do_sample=True, top_k=3, ignore_eos=True)
        pairs.update(tuple(result.token_ids[:2]) for result in results)
    expected = {}
    for first, chance in top_three(model, prompt):
        expected |= {
            (first, x): 600 * chance * own for x, own in top_three(model, [*prompt, first])
        }
    assert pairs.keys() == expected.keys()
    assert (
        sum((pairs[k] - n) ** 2 / n for k, n in expected.items()) < 26.1
    )  # chi-squared, p = 0.001
    assert 100 < counts(engine)[0] < counts(engine)[1]


def top_three(model, ids):
    best = stock_logits(model, ids)[0].topk(3)
    return zip(best.indices.tolist(), best.values.softmax(0).tolist(), strict=True)


def test_drafting_adapts_to_what_is_accepted_and_what_a_row_costs(serve, drafting, line):
    def guessed(row, **keywords):
        line[1], engine = row, serve(**drafting)
        engine.generate(text(2, 40), 200, ignore_eos=True, **keywords)
        return counts(engine)[1]

    assert guessed(1e6) == 0
    assert guessed(100) > 60
    assert guessed(400, do_sample=True, temperature=100, seed=0) < 20


def test_draft_tokens_give_way_in_a_tight_pool(serve, model, drafting):
    engine = serve(max_cache_bytes=768 * 80 * (2 if drafting["draft_model"] else 1), **drafting)
    prompts = [text(seed, 10) for seed in range(3)]
    for prompt, result in zip(
        prompts, engine.generate_batch(prompts, 71, ignore_eos=True), strict=True
    ):
        assert_as_stock(model, prompt, result)
        assert result.generated_tokens == 71
    assert engine.cache_stats()["total_slots"] == 80
    assert_no_leak(engine)


def test_a_draft_models_cache_keeps_tenants_apart_and_is_reset(serve, draft):
    engine = serve(speculation="draft", draft_model=draft)
    for keywords in (
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"cache_salt": "a", "mode": "baseline"},
    ):
        engine.generate(text(0, 50), 5, **keywords)
    index = engine._client.core.scheduler.speculator.draft_model._core.cache.index
    assert len({chunk.namespace for chunk in index}) == 3
    engine.reset_cache()
    assert not len(index)


def test_a_draft_model_gets_no_host_tier_of_its_own_on_cuda(serve, draft, monkeypatch):
    open_tiers, cuda = factory.open_tiers, torch.device("cuda")
    monkeypatch.setattr(factory, "open_tiers", lambda x, _, *rest: open_tiers(x, cuda, *rest))
    core = serve(draft_model=draft, max_host_bytes="1MB")._client.core
    assert core.cache.tiers
    assert not core.scheduler.speculator.draft_model._core.cache.tiers


def test_a_draft_model_that_fails_is_dropped(serve, model, draft, caplog):
    engine = serve(speculation="draft", draft_model=draft)
    engine._client.core.scheduler.speculator.draft_model._core.runner.compute = lambda *_: 1 / 0
    assert_as_stock(model, text(0, 50), engine.generate(text(0, 50), 9))
    assert caplog.text.count("the draft model failed with ZeroDivisionError") == 1


def test_the_least_kv_budget_that_is_named_serves_both_models(serve, draft):
    options = {"draft_model": draft, "max_cache_bytes": "2MB"}
    assert serve(kv_budget=least_budget(serve, **options), **options).verify_correctness(4)


def test_no_draft_token_crosses_a_rope_scaling_switch(serve, monkeypatch):
    model, asked = phi3(60), {"ignore_eos": True, "logprobs": 0}
    expected = serve(model, speculation="off").generate(text(0, 50), 20, **asked)
    whole = np.array(text(0, 50) + expected.token_ids)
    monkeypatch.setattr(
        "kvboost.engine.speculation.speculator.propose_ngram",
        lambda x, n: (whole[len(x) :][:n], 16),
    )
    found = [x.logprob for x in serve(model).generate(text(0, 50), 20, **asked).logprobs]
    assert found == pytest.approx([x.logprob for x in expected.logprobs], abs=1e-3)


def test_a_draft_with_another_vocabulary_is_refused(serve, draft):
    with pytest.raises(ModelError, match=r"another vocabulary.*give one with the 258 of"):
        serve(tokenizer=byte_tokenizer([("t", "h")]), draft_model=draft)
    for options in ({"speculation": "draft"}, {"speculation": "off", "draft_model": draft}):
        with pytest.raises(OptionError, match="draft_model"):
            serve(**options)


@pytest.mark.parametrize(
    ("tokens", "following", "agreed"),
    [
        ([1], [], 0),
        ([1, 2, 3], [], 0),
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [3, 4, 9], 2),
        ([7, 8, 7, 8], [7, 8, 7], 2),
    ],
)
def test_the_ngram_proposer_follows_the_longest_match(tokens, following, agreed):
    found = propose_ngram(np.array(tokens), 3)
    assert (found[0].tolist(), found[1]) == (following, agreed)
