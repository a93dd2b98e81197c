import numpy as np
import pytest
import torch

from kvboost import ContextLengthError, PromptError
from kvboost.bench import prose
from kvboost.chat.prompts import PromptEncoder
from tests.models import BOS, VOCABULARY, byte_tokenizer, real_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def encode(tokenizer):
    encoder = PromptEncoder(tokenizer, VOCABULARY, context=100)
    return lambda prompt, **keywords: encoder.encode(prompt, **keywords).tolist()


def test_ids_come_in_any_container(encode):
    for ids in ([1, 2], (1, 2), np.array([1, 2]), torch.tensor([[1, 2]]), [np.int64(1), 2]):
        assert encode(ids) == [1, 2]


def test_the_bos_token_appears_once(encode, tokenizer):
    rendered = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert encode(CHAT) == encode(rendered) == encode("[user]Hi\n[assistant]")
    assert encode(CHAT).count(BOS) == 1


def test_text_to_warm_gets_no_generation_prompt(encode):
    assert encode(CHAT, for_generation=False) == encode("[user]Hi\n")


def test_content_in_parts_is_joined(encode):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert encode([{"role": "user", "content": parts}]) == encode(CHAT)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        (CHAT[0], "not dict"),
        ([1, 258], "258 at position 1 .* 0 to 257"),
        ([-1], "-1 at position 0"),
        ([10**5000], "outside"),
        ([1.0], "item 0"),
        ([True], "item 0"),
        (["a", "b"], "item 0"),
        ([[1, 2]], "item 0"),
        ("a\ud800", r"\\ud800"),
        ([{"content": "x"}], "message 0"),
        ([*CHAT, "x"], "message 1"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "parts of text"),
        ("x" * 100, "101 tokens.* 100 tokens"),
        ([1] * 101, "101 tokens.* 100 tokens"),
    ],
)
def test_a_bad_prompt_is_named(encode, prompt, message):
    with pytest.raises(PromptError, match=message):
        encode(prompt)


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("words", [200_000, 20_000_000])
def test_a_huge_text_is_rejected_after_tokenizing_little_of_it(as_chat, words):
    tokenizer, read = byte_tokenizer(), []
    stock = tokenizer.encode
    tokenizer.encode = lambda text, **keywords: read.append(len(text)) or stock(text, **keywords)
    huge = "word " * words
    prompt = [{"role": "user", "content": huge}] if as_chat else huge
    with pytest.raises(ContextLengthError, match=r"1(00)?,000,0\d\d characters.* 8,192 tokens"):
        PromptEncoder(tokenizer, VOCABULARY, 8192).encode(prompt)
    assert sum(read) <= 100_000


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('roles must alternate') }}", "alternate")],
)
def test_a_chat_needs_a_template_that_takes_it(template, message):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(PromptError, match=message):
        PromptEncoder(tokenizer, VOCABULARY, 100).encode(CHAT)


def test_a_huge_text_is_tokenized_in_pieces_to_the_same_tokens(monkeypatch):
    tokenizer, text = real_tokenizer(), " ".join(prose.sentences()[:200])
    encoder, ids, lengths = PromptEncoder(tokenizer, len(tokenizer), 100), PromptEncoder._ids, []
    monkeypatch.setattr("kvboost.chat.prompts.PIECE_CHARACTERS", 500)
    monkeypatch.setattr(PromptEncoder, "_ids", lambda *x: lengths.append(len(x[1])) or ids(*x))
    assert encoder.tokenize(text).tolist() == tokenizer.encode(text)
    assert max(lengths) < 600 < len(text) / 10
