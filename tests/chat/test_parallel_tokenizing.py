import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from kvboost.chat import parallel_tokenizing
from kvboost.chat.parallel_tokenizing import ParallelTokenizer
from tests.models import EOS, byte_tokenizer, real_tokenizer

WORDS = [
    "the",
    "it's",
    "naïve",
    "字母",
    "12345",
    "x_y",
    "<|im_end|>",
    "</s>",
    "a.",
    "🙂",
    "ab",
    "b",
]
GAPS = [" "] * 6 + ["  ", "\n", " \n\n", "\t", ""]


@pytest.fixture(autouse=True)
def _short_pieces(monkeypatch):
    monkeypatch.setattr(parallel_tokenizing, "MIN_CHARACTERS", 200)
    monkeypatch.setattr(parallel_tokenizing, "CUT_DISTANCE", 70)


def mixed_text(seed):
    chance = random.Random(seed)
    return "".join(chance.choice(WORDS) + chance.choice(GAPS) for _ in range(300))


@pytest.mark.parametrize("add_special_tokens", [True, False])
@pytest.mark.parametrize("make", [real_tokenizer, byte_tokenizer])
def test_the_pieces_give_the_tokens_of_the_whole(make, add_special_tokens, monkeypatch):
    parallel, sizes = ParallelTokenizer(tokenizer := make()), []
    encode = parallel._encode
    monkeypatch.setattr(parallel, "_encode", lambda x, y: sizes.append(len(x)) or encode(x, y))
    for text in map(mixed_text, range(20)):
        expected = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        assert parallel.encode(text, add_special_tokens) == expected
    assert max(sizes) < 10  # no text was tokenized whole


def with_a_token_of_two_words():
    (tokenizer := byte_tokenizer()).add_tokens(["b b"])
    return tokenizer


def with_an_end_token():
    ending = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
    (tokenizer := byte_tokenizer()).backend_tokenizer.post_processor = ending
    return tokenizer


def with_a_token_longer_than_the_margin():
    """It has no pre-tokenizer, so a token may span any number of words."""
    vocabulary = [(x, -1.0) for x in ("?", "b", " ", "b " * 100)]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.Unigram(vocabulary, 0)))


def with_spaces_that_end_words():
    backend = Tokenizer(models.WordLevel({"?": 0, "b": 1, "b ": 2, " ": 3}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    "make",
    [
        with_a_token_of_two_words,
        with_an_end_token,
        with_a_token_longer_than_the_margin,
        with_spaces_that_end_words,
    ],
)
def test_a_text_is_not_cut_where_that_would_change_its_tokens(make):
    tokenizer, text = make(), "b " * 200
    assert ParallelTokenizer(tokenizer).encode(text, True) == tokenizer.encode(text)


def test_an_end_token_stays_last_in_a_text_that_begins_with_it():
    tokenizer, text = with_an_end_token(), "</s>" * 8 + "b " * 200
    assert ParallelTokenizer(tokenizer).encode(text, True) == tokenizer.encode(text)


@pytest.mark.parametrize("token", [AddedToken("b" * 80 + " "), AddedToken("b" * 80, rstrip=True)])
def test_a_long_added_token_keeps_the_space_after_it(token):
    (tokenizer := byte_tokenizer()).add_tokens([token])
    text = ("b" * 80 + " ") * 5
    assert ParallelTokenizer(tokenizer).encode(text, True) == tokenizer.encode(text)
