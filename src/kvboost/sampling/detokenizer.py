"""Incremental detokenization with stop strings.

`tokenizers.decoders.DecodeStream` cannot replace the decoding here. It has no flush, so it drops an
incomplete character at the end of the output; it raises "Invalid prefix" when a byte-fallback model
emits invalid UTF-8; and it needs a tokenizer with a Rust backend.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
MAX_PENDING, MAX_CHARACTER_BYTES = 16, 4


class Detokenizer:
    """Converts one request's output tokens to text deltas.

    It emits only text that is final: never part of a character, nor any part of a stop string.
    `prompt_end` is the last few prompt tokens, which the first output token is decoded after.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        prompt_end: list[int],
        stops: Sequence[str],
        *,
        keep_special: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._keep_special = keep_special
        self.text = ""  # all text emitted so far
        self.stopped: str | None = None  # the stop string that matched, if any
        self._held = ""  # decoded text that may be the start of a stop string
        self._pending: list[int] = []  # tokens that do not yet decode to complete characters
        # A token's text depends on the one before it: SentencePiece drops a leading space.
        self._context: list[int] = []
        for start in reversed(range(len(prompt_end))):
            if (text := self._decode(prompt_end[start:])) and REPLACEMENT not in text:
                self._context = prompt_end[start:]
                break

    @property
    def num_decoded(self) -> int:
        """How many characters have been emitted, or are held back as a possible stop string."""
        return len(self.text) + len(self._held)

    def add(self, token: int) -> str:
        """Append a token and return the text that it makes final, which may be empty."""
        self._pending.append(token)
        text = self._decode_pending()
        if not text or text.endswith(REPLACEMENT):
            return self._release_oldest(text) if len(self._pending) >= MAX_PENDING else ""
        self._context, self._pending = self._pending, []
        return self._emit(text, last=False)

    def finish(self) -> str:
        """Return the text still held back. An incomplete character becomes U+FFFD."""
        return "" if self.stopped else self._emit(self._decode_pending(), last=True)

    def _release_oldest(self, text: str) -> str:
        """Shorten a long run of tokens that end in no whole character, which would be quadratic.

        Only its last few can still become one. `text` is what the whole run decodes to.
        """
        if not self._keep_special:
            special = set(self._tokenizer.all_special_ids)
            self._pending = [token for token in self._pending if token not in special]
        if len(pending := self._pending) < MAX_PENDING // 2:
            return ""
        context, last = self._context, len(pending) - MAX_CHARACTER_BYTES + 1
        for cut in range(last, last - MAX_CHARACTER_BYTES, -1):  # look for a character's start
            self._context, self._pending = context, pending[:cut]
            head = self._decode_pending()
            self._context, self._pending = pending[:cut] if head else context, pending[cut:]
            if head + self._decode_pending() == text:
                break
        return self._emit(head, last=False)

    def _decode_pending(self) -> str:
        """Return the text that the pending tokens add after the context tokens."""
        before, both = self._decode(self._context), self._decode(self._context + self._pending)
        # With byte fallback, one invalid byte also changes how the bytes before it decode.
        return both[len(before) :] if both.startswith(before) else self._decode(self._pending)

    def _emit(self, text: str, *, last: bool) -> str:
        """Emit text up to the first stop string, holding back a partial match unless `last`."""
        text = self._held + text
        end = len(text)
        if matches := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(matches)
        elif not last:
            partial = (at for at in range(end) if any(s.startswith(text[at:]) for s in self._stops))
            end = next(partial, end)
        self._held = text[end:]
        self.text += text[:end]
        return text[:end]

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens,
                skip_special_tokens=not self._keep_special,
                clean_up_tokenization_spaces=False,
            )
        )
