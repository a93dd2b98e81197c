"""Finds the text of single tokens, and sentence boundaries in token sequences."""

import re
from typing import TYPE_CHECKING

from kvboost.arrays import Ints

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CLOSERS = "\"')\\]\u201d\u2019\u300d\u300f\uff09"
# Chinese full stops and Hindi dandas are unambiguous; a Latin period also occurs in "3.14".
_SURE_END = re.compile(f"(\n|[\u3002\uff01\uff1f\u0964\u0965][{_CLOSERS}]*)\\Z")
_LIKELY_END = re.compile(f"[.!?][{_CLOSERS}]*\\Z")
_CONTEXT = 6  # tokens; one character may take three


def token_text(tokenizer: "PreTrainedTokenizerBase", token: int) -> str:
    """Return the text of one token, or an empty string for a special token."""
    return str(tokenizer.decode([token], skip_special_tokens=True))


def ends_sentence(tokenizer: "PreTrainedTokenizerBase", tokens: Ints, end: int) -> bool:
    """Return whether a sentence or a line ends just before `tokens[end]`."""
    window = tokens[max(0, end - _CONTEXT) : end].tolist()
    before = str(tokenizer.decode(window))
    if _SURE_END.search(before):
        return True
    if not _LIKELY_END.search(before):
        return False
    after = str(tokenizer.decode(window + tokens[end : end + 1].tolist()))[len(before) :]
    return not after[:1].strip()
