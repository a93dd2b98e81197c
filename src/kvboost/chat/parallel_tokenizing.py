"""Tokenizes a long text on all cores, to the same tokens as in one piece.

A tokenizer gives each text one core. On a GPU, that can take longer than all the rest of a cache
hit. So the text is cut between words, and its pieces are tokenized as a batch.
"""

import re
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

MIN_CHARACTERS = 16_000  # a shorter text gains too little to pay for checking its cuts
CUT_DISTANCE = 2500  # characters
MARGIN = 32  # characters on each side of a cut, on which it is checked
_SPACE_AFTER_WORD = re.compile(r"(?<=[^\W\d_]) ")
_SPACE_BETWEEN_WORDS = re.compile(_SPACE_AFTER_WORD.pattern + r"(?=[^\W\d_])")


class ParallelTokenizer:
    """Wraps a Hugging Face tokenizer. A text that cannot be cut safely is tokenized whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return what the tokenizer's own `encode` would."""
        if len(text) >= MIN_CHARACTERS and self._may_cut and (cuts := self._safe_cuts(text)):
            without_special, with_special = (
                self._encode("a b", x) for x in (False, add_special_tokens)
            )
            num_leading = len(with_special) - len(without_special)
            if without_special and with_special[num_leading:] == without_special:  # none trails
                pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
                ids = self._encode_batch(pieces).input_ids
                return list(chain(with_special[:num_leading], *ids))
        return self._encode(text, add_special_tokens)

    @cached_property
    def _may_cut(self) -> bool:
        """Whether this is a fast tokenizer, none of whose added tokens could span a cut."""
        return hasattr(self._tokenizer, "backend_tokenizer") and not any(
            _SPACE_AFTER_WORD.search(token.content + " " * token.rstrip)
            for token in self._tokenizer.added_tokens_decoder.values()
        )

    def _safe_cuts(self, text: str) -> list[int]:
        """Return places where the pre-tokenizer splits, and a cut changes no token nearby.

        No token spans such a split, so text further from the cut is not affected either.
        """
        starts = range(CUT_DISTANCE, len(text), CUT_DISTANCE)
        found = (_SPACE_BETWEEN_WORDS.search(text, x, x + CUT_DISTANCE) for x in starts)
        if not (cuts := [match.start() for match in found if match]):
            return []
        sides = [(text[cut - MARGIN : cut], text[cut : cut + MARGIN]) for cut in cuts]
        batch = self._encode_batch([x for a, b in sides for x in (a + b, a, b)])

        def is_safe(number: int) -> bool:
            joined, left, right = batch.input_ids[3 * number : 3 * number + 3]
            words_at_cut = batch.word_ids(3 * number)[len(left) - 1 : len(left) + 1]
            return bool(joined == left + right) and len(set(words_at_cut)) == 2

        return [cut for number, cut in enumerate(cuts) if is_safe(number)]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _encode_batch(self, texts: list[str]) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
