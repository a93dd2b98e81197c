"""Biases, penalties, log-probabilities and schemas."""

import json

import pytest
import torch

from kvboost import OptionError
from tests.bounds import assert_within_rounding, in_bfloat16
from tests.models import stock_logits, text


def test_biases_and_penalties_are_those_of_openais_formula(serve, model):
    how = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": {5: 6, "9": 5.5}}
    tokens = serve().generate(text(0, 20), 40, ignore_eos=True, **how).token_ids
    for place, logits in enumerate(stock_logits(model, text(0, 20) + tokens[:-1], 40)):
        counts = torch.bincount(
            torch.tensor(tokens[:place], dtype=torch.long), minlength=len(logits)
        )
        shifted = logits - 0.4 * counts - 0.7 * (counts > 0)
        shifted[[5, 9]] += torch.tensor([6, 5.5])
        assert tokens[place] == shifted.argmax()
    assert 1 < tokens.count(5) < 20


@pytest.mark.parametrize("dtype", ["float32", None])
def test_logprobs_of_a_cached_prompt_and_its_output_are_the_stock_models(serve, model, dtype):
    engine, prompt = serve(dtype=dtype, max_step_tokens=100), text(0, 300)
    engine.warm(prompt)
    how = {"logprobs": 3, "prompt_logprobs": 3, "do_sample": True, "temperature": 2, "seed": 0}
    result, _ = engine.generate_batch([prompt, text(1, 70)], 5, ignore_eos=True, **how)
    whole, found = prompt + result.token_ids, result.prompt_logprobs + result.logprobs
    assert [each.token for each in found] == whole[1:]
    ours = torch.tensor([[each.logprob, *(value for _, value in each.top)] for each in found])

    def logprobs_of(stock_model):
        stock = stock_logits(stock_model, whole[:-1], 0).log_softmax(-1)
        chosen = stock.gather(1, torch.tensor(whole[1:])[:, None])
        return torch.cat([chosen, stock.topk(3).values], 1)

    if dtype == "float32":
        torch.testing.assert_close(ours, logprobs_of(model), atol=1e-3, rtol=0)
    else:
        assert_within_rounding(ours, logprobs_of(model), logprobs_of(in_bfloat16(model)))


@pytest.mark.parametrize("seed", range(4))
def test_even_a_random_model_follows_a_schema(serve, seed):
    items = {"type": "integer", "minimum": 3, "maximum": 40}
    schema = {"type": "array", "items": items, "minItems": 2, "maxItems": 4}
    result = serve().generate(
        "Go", 99, do_sample=True, seed=seed, json_schema=schema, ignore_eos=True
    )
    numbers = json.loads(result.output_text)
    assert (result.finish_reason, 2 <= len(numbers) <= 4) == ("stop", True)
    assert all(3 <= number <= 40 for number in numbers)


@pytest.mark.parametrize(
    "bad",
    [
        {"json_schema": "[]"},
        {"json_schema": {"type": "string", "pattern": "("}},
        {"logit_bias": {258: 1}},
        {"logit_bias": {1: 101}},
        {"logit_bias": "1"},
        {"logprobs": 21},
        {"presence_penalty": 3},
    ],
)
def test_a_bad_value_is_named(serve, bad):
    with pytest.raises(OptionError, match=next(iter(bad))):
        serve().generate("Go", **bad)
