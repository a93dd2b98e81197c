import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvboost.sampling.detokenizer import Detokenizer
from tests.models import BOS


def deltas(tokenizer, tokens, stops=(), prompt_end=()):
    detokenizer, emitted = Detokenizer(tokenizer, list(prompt_end), stops), []
    for token in tokens:
        emitted.append(detokenizer.add(token))
        if detokenizer.stopped:
            break
    emitted.append(detokenizer.finish())
    assert "".join(emitted) == detokenizer.text
    return emitted


@given(st.lists(st.integers(0, 257), max_size=30), st.lists(st.integers(0, 255), max_size=8))
def test_the_deltas_add_up_to_the_decoded_output(tokenizer, tokens, prompt_end):
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(deltas(tokenizer, tokens, prompt_end=prompt_end)) == expected


@given(st.text("abé", max_size=20), st.text("abé", min_size=1, max_size=4))
def test_no_part_of_a_stop_string_is_emitted(tokenizer, text, stop):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(deltas(tokenizer, tokens, [stop])) == text.partition(stop)[0]


def test_text_is_held_no_longer_than_it_must_be(tokenizer):
    tokens = tokenizer.encode("aEbé", add_special_tokens=False)
    assert deltas(tokenizer, tokens, ["END"]) == ["a", "", "Eb", "", "é", ""]


def test_sentencepiece_keeps_its_spaces_and_its_fallback_bytes():
    symbols = ["<unk>", "<s>", "</s>", "▁Hello", "▁world", "<0xC3>", "<0xA9>"]
    tokenizer = LlamaTokenizer(vocab={symbol: n for n, symbol in enumerate(symbols)}, merges=[])
    assert "".join(deltas(tokenizer, [4, 1, 4], prompt_end=[3])) == " world world"
    assert "".join(deltas(tokenizer, [5, 6, 4], prompt_end=[3, 5, 6])) == "é world"


def test_invalid_and_incomplete_fallback_bytes_become_replacement_characters():
    symbols = ["<unk>", "<s>", "</s>", "▁world", "<0x54>", "<0x86>", "<0xC3>"]
    tokenizer = LlamaTokenizer(vocab={symbol: n for n, symbol in enumerate(symbols)}, merges=[])
    assert deltas(tokenizer, [4, 5, 3, 6]) == ["T", "", "\ufffd world", "", "\ufffd"]


@pytest.mark.parametrize("data", [b"\xff" * 3, "\ufffd".encode(), b"\xe4" * 3, None])
def test_a_long_run_without_a_whole_character_takes_linear_work(tokenizer, monkeypatch, data):
    by_byte = bytes_to_unicode()
    run = [BOS] * 3000 if data is None else [tokenizer.vocab[by_byte[x]] for x in data] * 1000
    tokens = run + tokenizer.encode("世界!", add_special_tokens=False)
    expected, decode, decoded = tokenizer.decode(tokens, True), tokenizer.decode, []
    monkeypatch.setattr(
        tokenizer, "decode", lambda x, **y: decoded.append(len(x)) or decode(x, **y)
    )
    text = Detokenizer(tokenizer, [], ())
    assert "".join(map(text.add, tokens)) + text.finish() == expected
    assert max(decoded) < 50
