"""Turns a reply's tokens into text as they come."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Gives out only text that is final: never half a character, nor any part of a stop string."""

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
        self.text = ""  # all that was given out
        self.stopped: str | None = None  # by this stop string
        self._held = ""  # may yet turn into a stop string
        self._undecoded: list[int] = []
        # A token's text depends on the one before it: SentencePiece drops a leading space.
        self._context: list[int] = []
        for start in reversed(range(len(prompt_end))):
            if (text := self._decode(prompt_end[start:])) and BROKEN not in text:
                self._context = prompt_end[start:]
                break

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        text = self._fresh_text()
        if not text or text.endswith(BROKEN):
            return ""
        self._context, self._undecoded = self._undecoded, []
        return self._release(text, last=False)

    def finish(self) -> str:
        """Whatever was still held back."""
        return "" if self.stopped else self._release(self._fresh_text(), last=True)

    def _fresh_text(self) -> str:
        before, both = self._decode(self._context), self._decode(self._context + self._undecoded)
        return both[len(before) :] if both.startswith(before) else self._decode(self._undecoded)

    def _release(self, text: str, *, last: bool) -> str:
        text = self._held + text
        end = len(text)
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(found)
        elif not last:
            opens = (at for at in range(end) if any(s.startswith(text[at:]) for s in self._stops))
            end = next(opens, end)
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
