"""Keeps control tokens that a message only spells out from being tokenized as the real ones.

Escaping puts a random word after the first character of each such spelling, so that the tokenizer
does not match it. A copy of the tokenizer then removes that word in its normalizer, which runs
after added tokens are matched and before anything else. The text is thus tokenized as plain text,
in its context. `sanitize_control_tokens` in `transformers` is newer than our floor, and cannot
tell a system message from a user's.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any
from uuid import uuid4

ESCAPE = "x" + uuid4().hex  # letters and digits survive `tojson` and `repr` in a template


class Escaper:
    """Escapes a set of control tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # Grouping by the first two characters keeps the search fast with thousands of tokens.
        groups = groupby(sorted(x for x in tokens if len(x) > 1), lambda token: token[:2])
        starts = (
            f"{re.escape(start[0])}(?={re.escape(start[1])}"
            f"(?:{'|'.join(re.escape(token[2:]) for token in group)}))"
            for start, group in groups
        )
        self._start = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Return a string, or a JSON value with all its strings, escaped."""
        if isinstance(value, str):
            return self._start.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value


def control_tokens(tokenizer: Any, is_markup: Callable[[str], bool]) -> set[str]:
    """Return the special tokens, and the other added tokens that are markup.

    Tokenizers often leave markup such as `<tool_call>` unmarked, so that decoding keeps it.
    """
    return {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or (_looks_like_markup(token.content) and is_markup(token.content))
    }


def _looks_like_markup(token: str) -> bool:
    """Tell markup from the words and the runs of whitespace that are added tokens too."""
    return bool(re.search(r"[<\[\N{FULLWIDTH VERTICAL LINE}].*\w", token))


class EscapedTextTokenizer:
    """Tokenizes text that holds escapes. It copies the tokenizer on first use."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return list(self._copy.encode(text, add_special_tokens=False).ids)
        pieces = text.split(ESCAPE)  # a tokenizer written in Python has no normalizer
        return [
            x for piece in pieces for x in self._tokenizer.encode(piece, add_special_tokens=False)
        ]

    @cached_property
    def _copy(self) -> Any:
        backend = self._tokenizer.backend_tokenizer
        config = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        unescape = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        steps = [unescape, *filter(None, [config["normalizer"]])]
        config["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in config["added_tokens"]:
            if token["special"] or _looks_like_markup(token["content"]):
                token["normalized"] = False  # or it would be matched once the escape is gone
        return type(backend).from_str(json.dumps(config))
