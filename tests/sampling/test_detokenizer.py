from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from kvboost.sampling.detokenizer import Detokenizer


def pieces(tokenizer, tokens, stops=(), prompt_end=()):
    reply, given_out = Detokenizer(tokenizer, list(prompt_end), stops), []
    for token in tokens:
        given_out.append(reply.add(token))
        if reply.stopped:
            break
    given_out.append(reply.finish())
    assert "".join(given_out) == reply.text
    return given_out


@given(st.lists(st.integers(0, 257), max_size=30), st.lists(st.integers(0, 255), max_size=8))
def test_the_pieces_add_up_to_the_decoded_reply(tokenizer, tokens, prompt_end):
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(pieces(tokenizer, tokens, prompt_end=prompt_end)) == expected


@given(st.text("abé", max_size=20), st.text("abé", min_size=1, max_size=4))
def test_no_part_of_a_stop_string_is_given_out(tokenizer, text, stop):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(pieces(tokenizer, tokens, [stop])) == text.partition(stop)[0]


def test_text_is_held_no_longer_than_it_must_be(tokenizer):
    tokens = tokenizer.encode("aEbé", add_special_tokens=False)
    assert pieces(tokenizer, tokens, ["END"]) == ["a", "", "Eb", "", "é", ""]


def test_sentencepiece_keeps_its_spaces_and_its_fallback_bytes():
    symbols = ["<unk>", "<s>", "</s>", "▁Hello", "▁world", "<0xC3>", "<0xA9>"]
    tokenizer = LlamaTokenizer(vocab={symbol: n for n, symbol in enumerate(symbols)}, merges=[])
    assert "".join(pieces(tokenizer, [4, 1, 4], prompt_end=[3])) == " world world"
    assert "".join(pieces(tokenizer, [5, 6, 4], prompt_end=[3, 5, 6])) == "é world"
