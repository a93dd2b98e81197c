import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, TextIteratorStreamer, pipeline

import kvboost
from kvboost.model.compat import CACHE_NAME
from scripts.small_models import small_model
from tests.model.test_families import phi3
from tests.models import (
    assert_no_leak,
    byte_tokenizer,
    real_model,
    real_tokenizer,
    text,
    tiny_model,
)

ONE = {"input_ids": torch.tensor([text(0, 60)])}
MASK = torch.tensor([[1] * 60, [0] * 25 + [1] * 35])
PADDED = {"input_ids": torch.tensor([text(0, 60), text(1, 60)]) * MASK, "attention_mask": MASK}


@pytest.fixture
def patched(tokenizer):
    """Gives a patched model, its engine, and an untouched copy."""
    models = []

    def make(model=None, tokenizer=tokenizer, **options):
        models.append(model := model or tiny_model())
        stock = copy.deepcopy(model)
        engine = kvboost.patch(
            model, tokenizer, **{"dtype": "float32", "max_cache_bytes": "50MB"} | options
        )
        return model, engine, stock

    yield make
    for model in models:
        kvboost.unpatch(model)


def both(model, stock, **arguments):
    results = []
    for each in (model, stock):
        torch.manual_seed(0)
        results.append(
            each.generate(**{"max_new_tokens": 8, "pad_token_id": 0} | copy.deepcopy(arguments))
        )
    return results


@pytest.mark.parametrize("inputs", [ONE, PADDED], ids=["one", "padded"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"do_sample": True, "top_k": 20, "temperature": 1.5, "num_return_sequences": 2},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"eos_token_id": list(range(0, 258, 4))},
        {"stop_strings": ["a", "Z"], "tokenizer": byte_tokenizer(), "max_new_tokens": 30},
    ],
)
def test_generate_returns_what_the_stock_one_does_and_then_hits(patched, inputs, arguments):
    model, engine, stock = patched()
    for _ in range(2):
        before = engine.cache_stats()
        assert torch.equal(*both(model, stock, **inputs, **arguments))
    after = engine.cache_stats()
    assert after["cache_misses"] == before["cache_misses"] > 0
    assert (
        after["new_tokens"] - before["new_tokens"] == after["cache_hits"] - before["cache_hits"] > 0
    )
    assert after["running_requests"] == 0
    assert_no_leak(engine)


@pytest.mark.parametrize(
    "family", ["gpt2", "bloom", "lfm2", "gemma2", "gemma3", "mixtral", "mamba"]
)
def test_other_families_are_patched_too(patched, family):
    model, engine, stock = patched(small_model(family))
    for _ in range(2):
        assert torch.equal(*both(model, stock, **PADDED))
    assert engine.cache_stats()["cache_hits"] == 2


def test_a_result_has_its_scores_and_a_cache_to_go_on_from(patched):
    model, engine, stock = patched()
    model.generation_config.num_beams = 3
    ours, theirs = both(
        model, stock, **PADDED, num_beams=1, return_dict_in_generate=True, output_scores=True
    )
    assert (type(ours), list(ours), engine.cache_stats()["cache_misses"]) == (
        type(theirs),
        list(theirs),
        2,
    )
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    longer = {"input_ids": ours.sequences, "attention_mask": torch.cat([MASK, torch.ones(2, 8)], 1)}
    going_on = (
        stock.generate(**longer, **{CACHE_NAME: x[CACHE_NAME]}, max_new_tokens=4)
        for x in (ours, theirs)
    )
    assert torch.equal(*going_on)
    assert type(getattr(ours, CACHE_NAME)) is DynamicCache


@pytest.mark.parametrize(
    "arguments",
    [
        ONE | {"num_beams": 3},
        ONE | {"prompt_lookup_num_tokens": 2},
        ONE | {CACHE_NAME: DynamicCache()},
        ONE | {"use_cache": False},
        ONE | {"position_ids": 2 * torch.arange(60)[None]},
        ONE | {"return_dict_in_generate": True, "output_hidden_states": True},
        PADDED | {"attention_mask": MASK.flip(1)},
        {"inputs_embeds": torch.ones(1, 5, 64)},
        {"input_ids": torch.tensor([text(0, 1020)])},
    ],
)
def test_what_it_cannot_speed_up_runs_the_stock_code(patched, arguments):
    model, engine, stock = patched()
    assert torch.equal(*(getattr(x, "sequences", x) for x in both(model, stock, **arguments)))
    assert engine.cache_stats()["cache_misses"] == 0


def test_a_batch_that_passes_a_scaling_switch_is_as_the_stock_one(patched):
    model, engine, stock = patched(phi3(50))
    for inputs in (PADDED, ONE, ONE):
        assert torch.equal(*both(model, stock, **inputs))
    assert engine.cache_stats()["cache_hits"] == 1


def test_a_streamer_gets_the_same_text_from_another_thread(patched, tokenizer):
    (model, engine, stock), texts = patched(), []
    for each in (model, stock):
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
        with ThreadPoolExecutor() as pool:
            pool.submit(each.generate, **ONE, streamer=streamer, max_new_tokens=20)
            texts.append(list(streamer))
    assert texts[0] == texts[1]
    assert engine.cache_stats()["cache_misses"] == 1


def test_batches_that_do_not_fit_together_take_turns(patched):
    model, engine, stock = patched(max_cache_bytes=100 * 768)
    with ThreadPoolExecutor() as pool:
        for pair in pool.map(lambda _: both(model, stock, **PADDED), range(2)):
            assert torch.equal(*pair)
    assert engine.cache_stats()["pauses"]
    assert_no_leak(engine)


def test_a_failure_in_the_callers_code_leaves_nothing_running(patched):
    model, engine, _ = patched()
    with pytest.raises(ZeroDivisionError):
        model.generate(**PADDED, max_new_tokens=5, logits_processor=[lambda *_: 1 / 0])
    assert engine.cache_stats()["running_requests"] == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].mlp.up_proj.weight.neg_(),
        lambda model: model.model.norm.register_forward_hook(lambda *given: -given[2]),
        lambda model: model.double(),
        lambda model: model.model.layers[0].mlp.up_proj.weight.data.neg_(),
        lambda model: model.model.rotary_emb.inv_freq.div_(4),
        lambda model: setattr(model.config, "num_hidden_layers", 2),
    ],
)
def test_a_model_that_has_changed_runs_the_stock_code(patched, change):
    model, engine, stock = patched()
    change(model), change(stock)
    with pytest.warns(UserWarning, match="has changed"):
        assert torch.equal(*both(model, stock, **ONE))
    assert engine.cache_stats()["cache_misses"] == 0


def test_one_call_undoes_it_and_a_copy_is_not_patched(patched, tokenizer):
    model, engine, stock = patched()
    with pytest.raises(kvboost.ModelError, match="patched already"):
        kvboost.patch(model, tokenizer)
    assert torch.equal(*both(copy.deepcopy(model), stock, **ONE))
    assert engine.cache_stats()["cache_misses"] == 0
    kvboost.unpatch(model)
    assert vars(model).keys() == vars(stock).keys()
    with pytest.raises(kvboost.ClosedError):
        engine.cache_stats()


def test_moved_text_is_used_only_when_asked_for(patched):
    for options, moves in (({}, False), ({"mode": "chunk_kv_reuse"}, True)):
        model, engine, _ = patched(**options)
        for seed in (1, 2):
            model.generate(torch.tensor([text(seed, seed) + text(0, 200)]), max_new_tokens=2)
        assert (engine.cache_stats()["moved_tokens"] > 0) == moves


def test_a_pipeline_on_the_real_model(patched):
    model, engine, stock = patched(copy.deepcopy(real_model()), None, dtype=None)
    chats = [
        [{"role": "user", "content": ask}] for ask in ("Name a planet.", "What is two and two?")
    ]
    settings = {"max_new_tokens": 6, "do_sample": False, "batch_size": 2}
    words = copy.deepcopy(real_tokenizer())
    ours, theirs = (pipeline("text-generation", x, tokenizer=words) for x in (model, stock))
    assert ours(chats, **settings) == theirs(chats, **settings) == ours(chats, **settings)
    assert engine.cache_stats()["cache_hits"] == 3
