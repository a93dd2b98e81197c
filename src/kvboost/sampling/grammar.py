"""Structured output: keeps generation inside a schema, a regex or a grammar, with llguidance."""

import json
import threading
from typing import Any

import torch
from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from llguidance.hf import from_tokenizer
from torch import Tensor

from kvboost.chat.formats import ReplyFormat
from kvboost.chat.replies.spec import ReplySpec, Validator
from kvboost.errors import ModelError, OptionError
from kvboost.options import Generation
from kvboost.sampling.reply_grammar import ReplyGrammar, is_constrained
from kvboost.sampling.schemas import in_schema_order, spaced

MAX_CACHED_SOURCE = 1 << 20  # characters, of all the compiled grammars that are kept
SPECIAL_TOKEN_MARK = b"\xff"  # which llguidance puts before the bytes of a special token


class GrammarCompiler:
    """Compiles grammars for one tokenizer. The first use takes about a second, to convert it."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        # Either may be the larger: a model pads its head, and a tokenizer may add a token.
        self._source = tokenizer, max(vocab_size, len(tokenizer))
        self._lock = threading.Lock()
        self._converted: LLTokenizer | None = None
        self._markers: dict[str, dict[str, int]] = {}  # by the name of the format
        # By salt too, since a quick compilation would show that another tenant uses the schema.
        self._compiled: LRUCache[object, tuple[LLMatcher, int]] = LRUCache(
            MAX_CACHED_SOURCE, lambda entry: entry[1]
        )

    def for_output(
        self, generation: Generation, reply: ReplySpec | None, end_tokens: frozenset[int]
    ) -> "Grammar | None":
        """Compile what a request's options and tools demand of its output, if they demand any."""
        name, answer = "a tool's schema", None
        for name, value in generation.constraints.items():
            answer = _answer_grammar(name, value)
        if reply and (answer or is_constrained(reply)):
            name = "a tool's schema" if reply.must_call else name
            grammars = ReplyGrammar(reply, self._special_markers(reply.format)).build(answer)
        elif answer:
            grammars = [answer]
        else:
            return None
        return self._compile(name, grammars, end_tokens, generation.cache_salt)

    def validators(self, reply: ReplySpec, salt: str | None = None) -> dict[str, Validator]:
        """Return a test of the arguments of each strict tool that the model may choose to call."""
        tools = () if reply.must_call else reply.tools.values()
        return {tool.name: self._validator(tool.schema, salt) for tool in tools if tool.strict}

    def _validator(self, schema: dict[str, Any], salt: str | None) -> Validator:
        grammar = self._compile(
            "a tool's schema", [{"json_schema": spaced(schema)}], frozenset(), salt
        )

        def is_valid(value: dict[str, Any]) -> bool:
            written = json.dumps(in_schema_order(value, schema), ensure_ascii=False)
            return grammar.accepts(
                self._tokenizer().tokenize_bytes(written.encode(errors="replace"))
            )

        return is_valid

    def _compile(
        self, name: str, grammars: list[Any], end_tokens: frozenset[int], salt: str | None
    ) -> "Grammar":
        source = json.dumps({"grammars": grammars})
        with self._lock:
            entry = self._compiled.get((salt, source))
        if not entry:
            matcher = LLMatcher(self._tokenizer(), source, log_level=0)
            if matcher.is_error():
                raise _unenforceable(name, matcher.get_error())
            entry = matcher, min(MAX_CACHED_SOURCE, max(len(source), MAX_CACHED_SOURCE // 64))
            with self._lock:
                self._compiled[salt, source] = entry
        return Grammar(entry[0], name, end_tokens)

    def _special_markers(self, form: ReplyFormat) -> dict[str, int]:
        if form.name not in self._markers:
            added = self._source[0].get_added_vocab()
            is_special = self._tokenizer().is_special_token
            self._markers[form.name] = {
                text: token
                for text, token in added.items()
                if is_special(token) and form.has_marker(text)
            }
        return self._markers[form.name]

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token stands for, which may be part of a character."""
        return self._tokenizer().decode_bytes([token]).removeprefix(SPECIAL_TOKEN_MARK)

    def _tokenizer(self) -> LLTokenizer:
        with self._lock:
            try:
                self._converted = self._converted or from_tokenizer(*self._source)
            except (ValueError, TypeError) as error:
                raise ModelError(f"this tokenizer cannot follow a schema: {error}") from None
            return self._converted


class Grammar:
    """A compiled grammar. It never changes: each output follows it with a matcher of its own."""

    def __init__(self, initial: LLMatcher, name: str, end_tokens: frozenset[int]) -> None:
        self._initial, self._name, self._end_tokens = initial, name, end_tokens

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self._initial.deep_copy(), self._name, self._end_tokens)

    def accepts(self, tokens: list[int]) -> bool:
        """Return whether `tokens` are a whole valid output."""
        matcher = self._initial.deep_copy()
        return bool(matcher.consume_tokens(tokens) and matcher.is_accepting())


class GrammarMatcher:
    """One output's position in a grammar. Where the grammar may end, so may any of `end_tokens`."""

    def __init__(self, matcher: LLMatcher, name: str, end_tokens: frozenset[int]) -> None:
        self._matcher, self._name, self._end_tokens = matcher, name, end_tokens

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._name, self._end_tokens)

    def allowed(self, vocab_size: int) -> Tensor:  # [vocab], bool
        """Return which tokens may come next."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        if self._matcher.is_accepting():
            allowed[[token for token in self._end_tokens if 0 <= token < len(allowed)]] = 1
        return allowed[:vocab_size] != 0

    def add(self, token: int) -> None:
        if token not in self._end_tokens or not self._matcher.is_accepting():
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(self._name, self._matcher.get_error())


def _answer_grammar(name: str, value: Any) -> dict[str, Any]:
    """Convert one of `Generation.constraints` to an llguidance grammar."""
    if name == "json_schema":
        return {"json_schema": spaced(json.loads(value))}
    if name == "choice":
        literals = (json.dumps(choice, ensure_ascii=False) for choice in value)
        return {"lark_grammar": "start: " + " | ".join(literals)}
    try:
        lark = f"start: /{regex_to_lark(value, '')}/" if name == "regex" else any_to_lark(value)
    except Exception as error:  # the converters have no exception class of their own
        raise _unenforceable(name, str(error)) from None
    return {"lark_grammar": lark}


def _unenforceable(name: str, reason: str) -> OptionError:
    return OptionError(f"{name} cannot be followed: {reason.partition(chr(10))[0][:300]}")
