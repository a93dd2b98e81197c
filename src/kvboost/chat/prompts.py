"""Converts a prompt (text, token ids or chat messages) to validated token ids."""

import re
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from kvboost.arrays import Ints
from kvboost.chat.control_tokens import ESCAPE, EscapedTextTokenizer
from kvboost.chat.conversation import Chat, checked_text
from kvboost.chat.infill import Infill, InfillTemplate
from kvboost.chat.parallel_tokenizing import ParallelTokenizer
from kvboost.chat.replies.spec import ReplySpec
from kvboost.chat.template import ChatTemplate
from kvboost.chat.tools import ToolOrder
from kvboost.checks import shown
from kvboost.errors import ContextLengthError, OptionError, PromptError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHAT_OPTIONS = "tools", "chat_template_kwargs", "continue_final_message"

# A model makes attention sinks of the first tokens of any text, and its first ordinary words. This
# text takes that role, so that a passage's KV is like what it would be in the middle of a prompt.
PASSAGE_LEAD_IN = (
    "Here are some documents about the subject, in no special order.\n\n"
    "The weather was mild that year, and the harvest came in early.\n\n"
)

# A tokenizer may drop characters, so a token limit alone does not bound the size of a prompt.
MAX_CHARACTERS_PER_TOKEN = 64
SLICE_CHARACTERS = 100_000  # a huge text's tokens are counted in slices of this size
MAX_TOKENS_PER_CUT = 64  # upper bound on the tokens that splitting a text in two can add
PIECE_CHARACTERS = 1_000_000
_WORD_START = re.compile(r"(?<=\S) \w")


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    tokens: Ints
    reply: ReplySpec | None = None  # set for a chat
    end_tokens: frozenset[int] = frozenset()  # in addition to the model's


Prompt = str | Sequence[int] | Ints | Sequence[Mapping[str, Any]] | Chat | Infill | EncodedPrompt


class PromptEncoder:
    """Applies the chat template, tokenizes, and checks the vocabulary and context length.

    With `escapes`, control tokens that a message spells out are tokenized as plain text.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        vocab_size: int,
        context: int,
        *,
        escapes: bool = True,
    ) -> None:
        self._tokenizer, self._escapes = tokenizer, escapes
        self._vocab_size = vocab_size
        self._context = context
        self._lock = threading.Lock()  # a tokenizer resets its truncation as it encodes
        self._parallel_tokenizer = ParallelTokenizer(tokenizer)
        self._escaped_text, self._tool_order = EscapedTextTokenizer(tokenizer), ToolOrder()
        # A tokenizer may have one template for tools and one for other chats, and can be changed.
        self._template_of = lru_cache(4)(partial(ChatTemplate, tokenizer, escapes=escapes))
        if isinstance(tokenizer.chat_template, str):
            self._template_of(tokenizer.chat_template)

    def encode(self, prompt: Prompt, *, for_generation: bool = True) -> Ints:
        """Return the token ids of a prompt, or raise `PromptError`."""
        return self.prepare(prompt, for_generation=for_generation).tokens

    def prepare(
        self, prompt: Prompt, *, for_generation: bool = True, salt: Hashable = None
    ) -> EncodedPrompt:
        """Tokenize a prompt, or raise `PromptError`.

        For a chat, `for_generation` adds the generation prompt, and `salt` names the cache
        namespace, within which equal tools keep one order.
        """
        value: Any = prompt
        if isinstance(value, EncodedPrompt):
            return value
        if isinstance(value, Infill):
            text = self._infill.render(value)
            start = [x for x in self._ids("", True) if x == self._tokenizer.bos_token_id]
            ids = self._check(start + self._tokenize(text, add_special_tokens=False))
            return EncodedPrompt(ids, end_tokens=self._infill.end_tokens)
        if _is_chat(value):
            self._check_message_count(value)
            value = Chat.of(value)
        if isinstance(value, Chat):
            template, text = self._render(value, for_generation, salt)
            ids = self._check(self._tokenize(text, add_special_tokens=False))
            return EncodedPrompt(ids, template.reply_spec(value, text))
        if hasattr(value, "tolist"):  # an array or a tensor, perhaps a batch of one
            value = (value[0] if value.ndim == 2 and len(value) == 1 else value).tolist()
        if not isinstance(value, str | list | tuple):
            raise PromptError(
                "a prompt is a string, a list of token ids or a list of chat messages, "
                f"not {type(value).__name__}"
            )
        if not value:
            raise PromptError("the prompt is empty")
        if isinstance(value, str):
            value = self._tokenize(value, add_special_tokens=self._needs_bos(value))
        return EncodedPrompt(self._check(value))

    def as_passage(self, prompt: Prompt) -> Ints:
        """Return the token ids of a text or of token ids, after those of `PASSAGE_LEAD_IN`."""
        if _is_chat(prompt) or isinstance(prompt, Chat):
            raise OptionError("passage needs a text or token ids, not chat messages")
        tokens = self.encode(prompt).tolist()
        has_bos = tokens[0] == self.lead_in[0] == self._tokenizer.bos_token_id
        return self._check(self.lead_in + tokens[has_bos:])

    @cached_property
    def lead_in(self) -> list[int]:
        return list(self.tokenize(PASSAGE_LEAD_IN).tolist())

    def render(self, chat: Chat, for_generation: bool, salt: Hashable = None) -> str:
        """Return a chat's text, which `tokenize` and `count` take without adding tokens."""
        return self._render(chat, for_generation, salt)[1]

    def count(self, text: str) -> int:
        return len(self._ids(text, False))

    def tokenize(self, text: str, add_special_tokens: bool = True, piece_length: int = 0) -> Ints:
        """Tokenize a text of any length, without checking it against the context length.

        A tokenizer takes about a hundred times a text's size in memory, so a long one is cut into
        pieces, before a word where possible. Other threads can tokenize between them.
        """
        pieces, start = [np.empty(0, np.int32)], 0
        while start < len(text) or len(pieces) == 1:
            end = start + (piece_length or PIECE_CHARACTERS)
            if cut := _WORD_START.search(text, end, end + SLICE_CHARACTERS):
                end = cut.start()
            adds = add_special_tokens and not start and self._needs_bos(text)
            pieces.append(np.array(self._ids(text[start:end], adds), np.int32))
            start = end
        return np.concatenate(pieces)

    def last_tokens(self, text: str, count: int) -> Ints:
        """Return a text's last `count` tokens, tokenizing little more than those."""
        count = min(count, self._context + 1)  # any more would be refused just the same
        length = 4 * (wanted := count + MAX_TOKENS_PER_CUT)
        while len(tokens := self.tokenize(text[-length:])) < wanted:
            if length >= min(len(text), MAX_CHARACTERS_PER_TOKEN * wanted):
                break
            length *= 2
        return tokens[-count:]

    def _needs_bos(self, text: str) -> bool:
        """Return whether a text lacks the BOS token, which a chat template may have written."""
        bos = self._tokenizer.bos_token
        return not (bos and text.startswith(bos))

    def _check(self, ids: Sequence[Any]) -> Ints:
        if not ids:
            raise PromptError("the prompt is empty once tokenized")
        if len(ids) > self._context:
            raise self._too_long(f"{len(ids):,} tokens", len(ids))
        # Valid ids are checked as an array. The slow loop below names the one that is not.
        with suppress(OverflowError):
            if set(map(type, ids)) == {int}:
                tokens = np.array(ids, np.int32)
                if tokens.min() >= 0 and tokens.max() < self._vocab_size:
                    return tokens
        for position, token in enumerate(ids):
            if type(token) is not int and (type(token) is bool or not isinstance(token, Integral)):
                raise PromptError(
                    f"item {position} of the prompt is {shown(token)}, not a token id"
                )
            if not 0 <= int(token) < self._vocab_size:
                raise PromptError(
                    f"token id {shown(token)} at position {position} is outside the model's "
                    f"vocabulary, 0 to {self._vocab_size - 1}"
                )
        return np.array(ids, np.int32)

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * max(self._context, 2**14):
            raise self._too_long(
                f"{len(text):,} characters", len(text) // MAX_CHARACTERS_PER_TOKEN + 1
            )
        if len(text) > min(2 * PIECE_CHARACTERS, max(2 * SLICE_CHARACTERS, 8 * self._context)):
            # Probably too long, and tokenizing all of it to find out could take minutes.
            at_least = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                at_least += (
                    len(self._ids(text[start : start + SLICE_CHARACTERS], False))
                    - MAX_TOKENS_PER_CUT
                )
                if at_least > self._context:
                    raise self._too_long(
                        f"{len(text):,} characters, over {at_least:,} tokens", at_least
                    )
        if len(text) > 8 * PIECE_CHARACTERS:  # no model's context is this long, but a trace's is
            return list(self.tokenize(text, add_special_tokens).tolist())
        return self._ids(text, add_special_tokens)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        checked_text(text)
        with self._lock:
            if ESCAPE in text:
                return self._escaped_text.encode(text)
            return self._parallel_tokenizer.encode(text, add_special_tokens)

    def _render(self, chat: Chat, for_generation: bool, salt: Hashable) -> tuple[ChatTemplate, str]:
        if not chat.messages:
            raise PromptError("the prompt is empty")
        self._check_message_count(chat.messages)
        if not self._tokenizer.chat_template:
            raise PromptError("this model has no chat template; give the prompt as a string")
        tools = self._tool_order.as_first_seen(chat.tools, salt) if chat.tools else []
        try:
            source = self._tokenizer.get_chat_template(tools=tools or None)
        except ValueError as error:
            raise PromptError(f"the model has no chat template for this chat: {error}") from None
        template = self._template_of(source)
        return template, template.render(chat, tools, for_generation)

    @cached_property
    def _infill(self) -> InfillTemplate:
        return InfillTemplate(self._tokenizer, escapes=self._escapes)

    def _check_message_count(self, messages: Sequence[Any]) -> None:
        if len(messages) > self._context:
            raise self._too_long(f"{len(messages):,} messages", len(messages))

    def _too_long(self, length: str, tokens: int) -> ContextLengthError:
        return ContextLengthError(
            f"the prompt has {length}, but the model's context holds {self._context:,} tokens; "
            "shorten the prompt"
        ).counted(tokens, self._context)


def with_chat_options(prompt: Prompt, *options: Any) -> Prompt:
    """Combine a prompt of messages with the values of `CHAT_OPTIONS`, if any of them is set."""
    if not (given := [name for name, value in zip(CHAT_OPTIONS, options, strict=False) if value]):
        return prompt
    if not _is_chat(prompt):
        raise OptionError(f"{given[0]} needs a prompt that is a list of chat messages")
    tools, *others = options
    if isinstance(tools, list | tuple):
        tools = [_schema_of_function(tool) if callable(tool) else tool for tool in tools]
    return Chat.of(prompt, tools, *others)


def _schema_of_function(function: Any) -> Any:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # it has an exception class for each fault of a docstring
        raise PromptError(f"{shown(function)} cannot be described as a tool: {error}") from None


def _is_chat(prompt: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
