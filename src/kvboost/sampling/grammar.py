"""Structured output: keeps generation inside a JSON schema, with llguidance."""

import json
import threading
from collections.abc import Callable
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from kvboost.errors import ModelError, OptionError

# If whitespace were free, a small model could fill its whole output with it.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarCompiler:
    """Compiles schemas for one tokenizer. The first use takes about a second, to convert it."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        # Either may be the larger: a model pads its head, and a tokenizer may add a token.
        self._source = tokenizer, max(vocab_size, len(tokenizer))
        self._lock = threading.Lock()
        self._converted: LLTokenizer | None = None

    def compile(self, schema: str) -> "Grammar":
        try:
            source = LLMatcher.grammar_from_json_schema(schema, defaults=SPACING)
        except ValueError as error:
            raise _unenforceable(str(error)) from None
        matcher = LLMatcher(self._tokenizer(), source, log_level=0)
        if matcher.is_error():
            raise _unenforceable(matcher.get_error())
        return Grammar(matcher)

    def validator(self, schema: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
        """Return a test of whether output constrained by `schema` could be a given object."""
        grammar, declared = self.compile(json.dumps(schema)), schema.get("properties") or ()

        def is_valid(value: dict[str, Any]) -> bool:
            ordered = {name: value[name] for name in declared if name in value} | value
            written = json.dumps(ordered, ensure_ascii=False).encode(errors="replace")
            return grammar.accepts(self._tokenizer().tokenize_bytes(written))

        return is_valid

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token stands for, which may be part of a character."""
        return (
            self._tokenizer().decode_bytes([token]).removeprefix(b"\xff")
        )  # a special token's mark

    def _tokenizer(self) -> LLTokenizer:
        with self._lock:
            try:
                self._converted = self._converted or from_tokenizer(*self._source)
            except (ValueError, TypeError) as error:
                raise ModelError(f"this tokenizer cannot follow a schema: {error}") from None
            return self._converted


class Grammar:
    """A compiled schema. It never changes: each output follows it with a matcher of its own."""

    def __init__(self, initial: LLMatcher) -> None:
        self._initial = initial

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self._initial.deep_copy())

    def accepts(self, tokens: list[int]) -> bool:
        """Return whether `tokens` are a whole valid output."""
        matcher = self._initial.deep_copy()
        return bool(matcher.consume_tokens(tokens) and matcher.is_accepting())


class GrammarMatcher:
    """One output's position in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def mask(self, logits: Tensor) -> Tensor:  # [vocab]
        """Return the logits with minus infinity for each token that may not come next."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        return logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())


def _unenforceable(reason: str) -> OptionError:
    return OptionError(f"json_schema cannot be followed: {reason.partition(chr(10))[0][:300]}")
