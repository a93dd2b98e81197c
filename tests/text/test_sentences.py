import numpy as np
import pytest

from kvboost.text.sentences import ends_sentence
from tests.models import byte_tokenizer, real_tokenizer


@pytest.mark.parametrize("make", [byte_tokenizer, real_tokenizer])
@pytest.mark.parametrize(
    "sentences",
    [
        ["Pi is 3.14 at x.org today.", ' "Is it?"', " Yes\n", "no end"],
        ["今天下雨。", "你来吗\uff1f", "不来"],
        ["आज बारिश है।", " तुम आओगे॥", " नहीं"],
    ],
    ids=["English", "Chinese", "Hindi"],
)
def test_sentence_ends_are_found(make, sentences):
    tokenizer = make()
    tokens = np.array(tokenizer.encode("".join(sentences), add_special_tokens=False))
    ends = [end for end in range(1, len(tokens)) if ends_sentence(tokenizer, tokens, end)]
    found = [tokenizer.decode(tokens[:end]) for end in ends]
    assert found == ["".join(sentences[:count]) for count in range(1, len(sentences))]
