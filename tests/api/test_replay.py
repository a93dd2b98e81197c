import pytest
import torch

from kvboost import GenerationMode
from kvboost.api import client_of
from kvboost.api.replay import agree_to_rounding, conversation_numbers, reply_logits
from kvboost.results import Logprob
from scripts.small_models import small_model
from tests.families import stock
from tests.models import text, tiny_model

EXACT, MOVED = GenerationMode.PREFIX_CACHE, GenerationMode.CHUNK_KV_REUSE


@pytest.mark.parametrize("family", ["llama", "lfm2", "bloom"])
def test_teacher_forcing_gives_the_stock_models_logits(serve, family):
    model = tiny_model() if family == "llama" else small_model(family)
    engine = serve(model, max_step_tokens=50)
    engine.warm(text(0, 150))
    prompts, replies = [text(0, 120), text(0, 170), [5]], [text(1, 200), [7], text(2, 3)]
    found = reply_logits(client_of(engine), prompts, replies, EXACT, [b""] * 3)
    for prompt, reply, logits in zip(prompts, replies, found, strict=True):
        expected = stock(model, prompt + reply[:-1])[len(prompt) - 1 :]
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


def test_turns_of_a_conversation_get_one_number_even_between_others():
    assert conversation_numbers([[1], [2], [1, 3], [2], [1, 3, 4], [3]]) == [0, 1, 0, 1, 0, 5]


def test_over_moved_text_it_gives_the_logits_that_decoding_sees(serve):
    engine, prompt = serve(dtype=None), text(1, 9) + text(0, 150) + text(2, 20)
    engine.warm(text(0, 150))
    reply = text(3, 10)
    (logits,) = reply_logits(client_of(engine), [prompt], [reply], MOVED, [b""], read_only=True)
    result = engine.generate(prompt, 1, logit_bias={reply[0]: 100})
    second = engine.generate([*prompt, reply[0]], 1)
    assert not result.exact
    assert torch.equal(
        logits[:2], torch.stack([result.first_token_logits, second.first_token_logits])
    )


def test_greedy_outputs_may_part_only_at_a_near_tie():
    def output(*tops):
        return [Logprob(*next(iter(top.items())), tuple(top.items())) for top in tops]

    def agrees(*tops):
        return agree_to_rounding(output(*tops), output({1: -0.5}, {2: -3.0, 9: -3.01}, {3: -0.1}))

    assert agrees({1: -0.53}, {9: -3.0, 2: -3.02}, {7: -4.0})
    assert not agrees({1: -0.53}, {9: -3.0, 2: -5.0}, {3: -0.1})
    assert not agrees({1: -0.53}, {8: -3.0, 7: -3.01}, {3: -0.1})  # as likely, but other tokens
    assert not agrees({1: -0.5}, {2: -3.0}, {3: float("nan")})
