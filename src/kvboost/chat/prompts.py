"""Converts a prompt (text, token ids or chat messages) to validated token ids."""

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

# A tokenizer may drop characters, so a token limit alone does not bound the size of a prompt.
MAX_CHARACTERS_PER_TOKEN = 64
SLICE_CHARACTERS = 100_000  # a huge text's tokens are counted in slices of this size
MAX_TOKENS_PER_CUT = 64  # upper bound on the tokens that splitting a text in two can add


class PromptEncoder:
    """Applies the chat template, tokenizes, and checks the vocabulary and context length."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int, context: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context = context
        self._lock = threading.Lock()  # a tokenizer resets its truncation as it encodes

    def encode(
        self,
        prompt: Prompt,
        *,
        for_generation: bool = True,
        tools: Sequence[Any] = (),
        continues: bool = False,
    ) -> Ints:
        """Return the token ids of a prompt, or raise `PromptError`.

        For chat messages, `for_generation` adds the generation prompt, and `continues` leaves
        the final message open for the model to continue.
        """
        value: Any = prompt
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
        elif isinstance(value[0], Mapping):
            value = self._tokenize(
                self._render(value, for_generation, tools, continues), add_special_tokens=False
            )
        return self._check(value)

    def count(self, messages: Any, tools: Sequence[Any], continues: bool) -> int:
        """Count the tokens of a chat of any length. Each slice after the first may add a token."""
        text = self._render(messages, True, tools, continues) if messages else ""
        return sum(
            len(self._ids(text[at : at + SLICE_CHARACTERS], False))
            for at in range(0, len(text), SLICE_CHARACTERS)
        )

    def tokenize(self, text: str) -> list[int]:
        """Tokenize a text of any length, without checking it against the context length."""
        return self._ids(text, self._needs_bos(text))

    def _needs_bos(self, text: str) -> bool:
        """Return whether a text lacks the BOS token, which a chat template may have written."""
        bos = self._tokenizer.bos_token
        return not (bos and text.startswith(bos))

    def _check(self, ids: Sequence[Any]) -> Ints:
        if not ids:
            raise PromptError("the prompt is empty once tokenized")
        if len(ids) > self._context:
            raise self._too_long(f"{len(ids):,} tokens")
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
            raise self._too_long(f"{len(text):,} characters")
        if len(text) > max(2 * SLICE_CHARACTERS, 8 * self._context):
            # Probably too long, and tokenizing all of it to find out could take minutes.
            at_least = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                at_least += (
                    len(self._ids(text[start : start + SLICE_CHARACTERS], False))
                    - MAX_TOKENS_PER_CUT
                )
                if at_least > self._context:
                    raise self._too_long(f"{len(text):,} characters, over {at_least:,} tokens")
        return self._ids(text, add_special_tokens)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        checked_text(text)
        with self._lock:
            return list(
                self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            )

    def _render(
        self, messages: Sequence[Any], for_generation: bool, tools: Sequence[Any], continues: bool
    ) -> str:
        """Apply the chat template, writing tools and calls as text if it does not handle them."""
        if len(messages) > self._context:
            raise self._too_long(f"{len(messages):,} messages")
        plain = [plain_message(message, index) for index, message in enumerate(messages)]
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
                add_generation_prompt=for_generation and not continues,
                continue_final_message=continues,
            )
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise PromptError(
                f"the model's chat template rejected the messages: {error}"
            ) from error
        return str(text)

    def _too_long(self, length: str) -> ContextLengthError:
        return ContextLengthError(
            f"the prompt has {length}, but the model's context holds {self._context:,} tokens; "
            "shorten the prompt"
        )


def checked_text(text: str) -> str:
    """Return the text unchanged, or raise `PromptError` if it holds a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = ascii(text[error.start])
        raise PromptError(f"the prompt holds {bad}, which is not valid Unicode") from None
    return text


def plain_message(message: Any, index: int) -> dict[str, Any]:
    """Validate a message and flatten its content to one string, which every template accepts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f'message {index} needs a "role" and a "content"')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f'the "content" of message {index} must be a string or parts of text')
    return {**message, "content": checked_text(content)}
