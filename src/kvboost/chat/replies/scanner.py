"""A cursor over text that is still arriving.

Its reading methods are generators, which suspend until enough text has arrived to decide. A parser
written with `yield from` therefore gives the same result however the text is cut into tokens.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

import regex

from kvboost.chat.formats import TAG

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = r"\s{0,32}+"  # every repetition is bounded, so that parsing takes linear time
_WORD = r'[^\s<>\[\]{}"]'
_PLACEHOLDERS = {
    "NAME": rf'(?P<name>{_WORD}{{1,256}}+)(?=[\s<>\[\]{{}}"])',
    "UID": r"(?P<id>[0-9a-zA-Z]{1,64}+)",
    "KEY": r'(?P<key>[^<>"\n]{1,256}+)',
}


@cache
def pattern_of(syntax: str) -> str:
    """Convert a syntax string of `formats` to a regular expression with optional whitespace."""
    words = regex.split(r"\s+|(?<=>)(?=<)", syntax.strip())
    pieces = (regex.split("(NAME|UID|KEY)", word) for word in words)
    return SPACE.join(
        "".join(_PLACEHOLDERS.get(piece) or regex.escape(piece) for piece in word)
        for word in pieces
    )


_compiled = cache(regex.compile)  # patterns come from the table of formats, never from a request


class Scanner:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._has_ended = False
        self._taken: list[str] = []

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text, self._at, self._has_ended = self._text[self._at :] + text, 0, is_last

    def peek(self, pattern: str) -> Reading[Any]:
        """Return the match of a pattern at the cursor, or None, without moving the cursor.

        More text must not be able to lengthen a match, so a pattern cannot end in a repetition.
        """
        while True:
            found = _compiled(pattern).match(self._text, self._at, partial=not self._has_ended)
            if not (found and found.partial):
                return found
            yield

    def match(self, pattern: str) -> Reading[Any]:
        """Like `peek`, but move the cursor past a match."""
        if found := (yield from self.peek(pattern)):
            self.take(len(found[0]))
        return found

    def until(self, pattern: str, emit: Emit) -> Reading[bool]:
        """Emit the text before a pattern's next match. Return False if the text ended first."""
        while True:
            found = _compiled(pattern).search(self._text, self._at, partial=not self._has_ended)
            if text := self.take((found.start() if found else len(self._text)) - self._at):
                emit(text)
            if self._has_ended or (found and not found.partial):
                return bool(found)
            yield

    def take(self, count: int) -> str:
        """Move the cursor over characters that have arrived, and return them without tags."""
        self._taken.append(text := self._text[self._at : self._at + count].replace(TAG, ""))
        self._at += count
        return text

    def pop_taken(self) -> str:
        """Return the text that the cursor has passed since the last call of this method."""
        text, self._taken = "".join(self._taken), []
        return text
