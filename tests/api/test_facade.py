import pytest
import torch

from kvboost import ClosedError, ContextLengthError, KVBoost, OptionError, PromptError
from tests.models import REAL, real_model, real_tokenizer, text, tiny_model

CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_chat_gets_the_stock_models_answer():
    inputs = real_tokenizer().apply_chat_template(
        CHAT, add_generation_prompt=True, return_tensors="pt"
    )
    stock = real_model().generate(**inputs, max_new_tokens=64, do_sample=False)
    expected = stock[0, inputs.input_ids.shape[1] :].tolist()
    with KVBoost.from_pretrained(REAL, dtype="float32") as engine:
        result = engine.generate(CHAT)
    assert (result.token_ids, result.finish_reason) == (expected, "stop")
    assert result.output_text == real_tokenizer().decode(expected, skip_special_tokens=True)
    assert "Paris" in result.output_text
    assert (result.prompt_tokens, result.generated_tokens) == (
        inputs.input_ids.numel(),
        len(expected),
    )
    assert 0 < result.ttft_ms < result.total_ms
    seconds = (result.total_ms - result.ttft_ms) / 1000
    assert result.tokens_per_sec == pytest.approx((len(expected) - 1) / seconds)


def test_a_stop_string_across_tokens_is_never_streamed(serve_real):
    engine = serve_real(dtype=None)
    stream = engine.stream("1, 2, 3,", stop=[", 7", "never"])
    assert "".join(stream) == stream.result.output_text == " 4, 5, 6"
    assert stream.result.finish_reason == "stop"


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.7}])
def test_greedy_decoding_equals_stock_generate(serve, model, settings):
    stock = model.generate(torch.tensor([text(0, 30)]), max_new_tokens=40, **settings)
    seen = []
    result = serve().generate(text(0, 30), 40, on_token=seen.append, **settings)
    assert result.token_ids == seen == stock[0, 30:].tolist()


def test_any_of_the_models_end_tokens_ends_the_output(serve):
    model = tiny_model()
    free = serve(model).generate(text(0, 30), 8, ignore_eos=True)
    model.generation_config.eos_token_id = [0, free.token_ids[0]]
    engine = serve(model)
    result = engine.generate(text(0, 30), 8)
    assert (result.generated_tokens, result.output_text, result.finish_reason) == (1, "", "stop")
    assert engine.generate(text(0, 30), 8, ignore_eos=True).token_ids == free.token_ids


def test_a_seed_gives_one_output_alone_and_in_a_batch(serve):
    engine, sampled = serve(dtype=None), {"do_sample": True, "ignore_eos": True}
    alone = engine.generate(text(0, 30), 20, seed=1, **sampled).token_ids
    assert (
        engine.generate_batch([text(1, 9), text(0, 30)], 20, seed=1, **sampled)[1].token_ids
        == alone
    )
    assert engine.generate(text(0, 30), 20, seed=2, **sampled).token_ids != alone
    assert engine.generate(text(0, 30), 20, **sampled).token_ids != alone


def test_an_output_ends_where_the_context_does(serve):
    engine = serve(tiny_model(max_position_embeddings=50))
    result = engine.generate(text(0, 45), 10**12, ignore_eos=True)
    assert (result.generated_tokens, result.finish_reason) == (6, "length")
    with pytest.raises(ContextLengthError, match=r"45 tokens at position_offset 6.* 50"):
        engine.warm(text(0, 45), 6)


def test_bad_input_is_refused_at_the_call_and_changes_nothing(serve):
    engine = serve()
    engine.warm(text(0, 50))
    before = engine.cache_stats()
    for error, message, call in [
        (PromptError, "empty", lambda: engine.stream("")),
        (PromptError, "empty", lambda: engine.warm([])),
        (ContextLengthError, "2,000.*1,024", lambda: engine.generate(text(0, 2000))),
        (PromptError, r"prompts\[1\].*999", lambda: engine.generate_batch([text(1, 9), [999]])),
        (PromptError, "list of prompts", lambda: engine.generate_batch("text")),
        (OptionError, "did you mean top_p", lambda: engine.generate("a", topp=0.5)),
        (OptionError, "on_token", lambda: engine.generate("a", on_token=3)),
        (OptionError, "position_offset", lambda: engine.warm("a", -1)),
        (OptionError, "max_new_tokens", lambda: engine.verify_correctness(0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert engine.cache_stats() == before
    assert engine.generate_batch([]) == []
    assert engine.generate(text(0, 50), 1).cached_tokens == 49


def test_a_closed_engine_says_so(model, tokenizer):
    with KVBoost(model, tokenizer) as engine:
        stream = engine.stream("a", 100, ignore_eos=True)
        next(stream)
    engine.close()
    for call in (lambda: list(stream), lambda: engine.generate("a"), engine.cache_stats):
        with pytest.raises(ClosedError):
            call()


def test_a_sampler_that_cannot_start_fails_only_its_own_request(model, tokenizer, monkeypatch):
    def fail(penalty):
        raise MemoryError

    monkeypatch.setattr("kvboost.sampling.sampler.RepetitionPenaltyLogitsProcessor", fail)
    with KVBoost(model, tokenizer) as engine:
        bystander = engine.stream(text(0, 50), 20, ignore_eos=True)
        next(bystander)
        with pytest.raises(MemoryError):
            engine.generate("a", repetition_penalty=2)
        list(bystander)
        assert bystander.result.generated_tokens == 20


def test_a_special_token_can_be_a_stop_string(serve_real):
    result = serve_real(dtype=None).generate(CHAT, stop="<|im_end|>", ignore_eos=True)
    assert (result.token_ids[-1], result.finish_reason) == (2, "stop")
