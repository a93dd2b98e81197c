"""Keeps a reply inside a JSON schema, with llguidance."""

import json
import threading
from collections.abc import Callable
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from kvboost.errors import ModelError, OptionError

# With free whitespace, a small model can fill its whole reply with it.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """The tokenizer is converted on first use, which takes about a second."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        # Either may be the larger: a model pads its head, and a tokenizer may add a token.
        self._source = tokenizer, max(vocab_size, len(tokenizer))
        self._lock = threading.Lock()
        self._converted: LLTokenizer | None = None

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            try:
                self._converted = self._converted or from_tokenizer(*self._source)
            except (ValueError, TypeError) as error:
                raise ModelError(f"this tokenizer cannot follow a schema: {error}") from None
            return self._converted

    def of(self, schema: str) -> "Grammar":
        try:
            source = LLMatcher.grammar_from_json_schema(schema, defaults=SPACING)
        except ValueError as error:
            raise _refused(str(error)) from None
        matcher = LLMatcher(self.tokenizer, source, log_level=0)
        if matcher.is_error():
            raise _refused(matcher.get_error())
        return Grammar(matcher)

    def test_of(self, schema: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
        """Whether an object fits the schema, as a reply that followed it would."""
        grammar, declared = self.of(json.dumps(schema)), schema.get("properties") or ()

        def fits(value: dict[str, Any]) -> bool:
            ordered = {name: value[name] for name in declared if name in value} | value
            written = json.dumps(ordered, ensure_ascii=False).encode(errors="replace")
            return grammar.accepts(self.tokenizer.tokenize_bytes(written))

        return fits


class Grammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def masked(self, logits: Tensor) -> Tensor:  # [vocabulary]
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        return logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def accepts(self, tokens: list[int]) -> bool:
        """As a whole reply. It leaves the grammar where it was."""
        matcher = self._matcher.deep_copy()
        return bool(matcher.consume_tokens(tokens) and matcher.is_accepting())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refused(self._matcher.get_error())


def _refused(reason: str) -> OptionError:
    return OptionError(f"json_schema cannot be followed: {reason.partition(chr(10))[0][:300]}")
