"""Turns any form of prompt into checked token ids."""

import re
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from kvboost.arrays import Ints
from kvboost.chat.tools import with_calls_as_text, with_tools_described
from kvboost.checks import shown
from kvboost.errors import ContextLengthError, PromptError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int] | Ints | Sequence[Mapping[str, Any]]

MOST_CHARACTERS_PER_TOKEN = 64  # a tokenizer may drop characters, so tokens are not limit enough
SLICE = 100_000  # characters of a huge text that are counted at a time
CUT_TOKENS = 64  # more than cutting a text in two can add to its count


class PromptEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int, context: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context = context
        self._lock = threading.Lock()  # a tokenizer resets its truncation as it encodes

    def encode(
        self,
        prompt: Prompt,
        *,
        for_reply: bool = True,
        tools: Sequence[Any] = (),
        continues: bool = False,
    ) -> Ints:
        """`for_reply` opens the assistant's turn, or with `continues` leaves the last one open."""
        given: Any = prompt
        if hasattr(given, "tolist"):  # an array or a tensor, perhaps a batch of one
            given = (given[0] if given.ndim == 2 and len(given) == 1 else given).tolist()
        if not isinstance(given, str | list | tuple):
            raise PromptError(
                "a prompt is a string, a list of token ids or a list of chat messages, "
                f"not {type(given).__name__}"
            )
        if not given:
            raise PromptError("the prompt is empty")
        if isinstance(given, str):
            given = self._tokenize(given, specials=self._lacks_opening(given))
        elif isinstance(given[0], Mapping):
            given = self._tokenize(self._render(given, for_reply, tools, continues), specials=False)
        return self._check(given)

    def count(self, messages: Any, tools: Sequence[Any], continues: bool) -> int:
        """Of a chat of any length. Each slice after the first may add a token."""
        text = self._render(messages, True, tools, continues) if messages else ""
        return sum(
            len(self._ids(text[at : at + SLICE], False)) for at in range(0, len(text), SLICE)
        )

    def whole(self, text: str) -> list[int]:
        """The tokens of a text of any length."""
        return self._ids(text, self._lacks_opening(text))

    def _lacks_opening(self, text: str) -> bool:
        """Text that a chat template wrote has its beginning-of-text token already."""
        opening = self._tokenizer.bos_token
        return not (opening and text.startswith(opening))

    def _check(self, ids: Sequence[Any]) -> Ints:
        if not ids:
            raise PromptError("the prompt is empty once tokenized")
        if len(ids) > self._context:
            raise self._too_long(f"{len(ids):,} tokens")
        for place, token in enumerate(ids):
            if type(token) is not int and (type(token) is bool or not isinstance(token, Integral)):
                raise PromptError(f"item {place} of the prompt is {shown(token)}, not an id")
            if not 0 <= int(token) < self._vocab_size:
                raise PromptError(
                    f"token id {shown(token)} at position {place} is outside the model's "
                    f"vocabulary, 0 to {self._vocab_size - 1}"
                )
        return np.array(ids, np.int32)

    def _tokenize(self, text: str, *, specials: bool) -> list[int]:
        if len(text) > MOST_CHARACTERS_PER_TOKEN * max(self._context, 2**14):
            raise self._too_long(f"{len(text):,} characters")
        if len(text) > max(2 * SLICE, 8 * self._context):
            # Probably too long, and tokenizing all of it to find out could take minutes.
            at_least = 0
            for start in range(0, len(text), SLICE):
                at_least += len(self._ids(text[start : start + SLICE], False)) - CUT_TOKENS
                if at_least > self._context:
                    raise self._too_long(f"{len(text):,} characters, over {at_least:,} tokens")
        return self._ids(text, specials)

    def _ids(self, text: str, specials: bool) -> list[int]:
        checked_text(text)
        with self._lock:
            return list(self._tokenizer.encode(text, add_special_tokens=specials, verbose=False))

    def _render(
        self, messages: Sequence[Any], for_reply: bool, tools: Sequence[Any], continues: bool
    ) -> str:
        if len(messages) > self._context:
            raise self._too_long(f"{len(messages):,} messages")
        plain = [plain_message(message, place) for place, message in enumerate(messages)]
        if not self._tokenizer.chat_template:
            raise PromptError("this model has no chat template; give the prompt as a string")
        try:
            template = self._tokenizer.get_chat_template(tools=list(tools) or None)
            if "tool_calls" not in template:
                plain = [with_calls_as_text(message) for message in plain]
            if tools and not re.search(r"\btools\b", template):
                plain = with_tools_described(plain, tools)
            text = self._tokenizer.apply_chat_template(
                plain,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=for_reply and not continues,
                continue_final_message=continues,
            )
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise PromptError(f"the model's chat template refused the messages: {error}") from error
        return str(text)

    def _too_long(self, length: str) -> ContextLengthError:
        return ContextLengthError(
            f"the prompt has {length}, but the model's context holds {self._context:,} tokens; "
            "shorten the prompt"
        )


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = ascii(text[error.start])
        raise PromptError(f"the prompt holds {bad}, which is not valid Unicode") from None
    return text


def plain_message(message: Any, place: int) -> dict[str, Any]:
    """The message with its content as one string, which every template understands."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f'message {place} needs a "role" and a "content"')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f'the "content" of message {place} must be a string or parts of text')
    return {**message, "content": checked_text(content)}
