"""Feeds a chat's output to the reply parser, with the special tokens of its format."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from kvboost.chat.formats import tagged, with_tagged_markers
from kvboost.chat.replies.parser import ReplyParser
from kvboost.chat.replies.spec import ReplySpec, Validator
from kvboost.results import ReplyDelta
from kvboost.sampling.detokenizer import Detokenizer


class ReplyReader:
    """Restores the format's special tokens, which `detokenizer` omits from the text.

    They are tagged, so a marker that the model only spells out, as when it quotes a file, is text.
    """

    def __init__(
        self, spec: ReplySpec, validators: Mapping[str, Validator], detokenizer: Detokenizer
    ) -> None:
        self._special, self._detokenizer = spec.special_markers, detokenizer
        reply_format = with_tagged_markers(spec.format, frozenset(self._special.values()))
        self.parser = ReplyParser(replace(spec, format=reply_format), validators)
        # A marker waits while the text before it is held back as a possible stop string.
        self._waiting: deque[tuple[int, str]] = deque()  # each with its offset in the text
        self._offset = 0  # of the text that has been parsed

    def add(self, token: int | None, text: str, is_last: bool) -> list[ReplyDelta]:
        """Parse one token, and the `text` that the detokenizer emitted. An end token is None."""
        if token is not None and token in self._special:
            self._waiting.append((self._detokenizer.num_decoded, tagged(self._special[token])))
        pieces = []
        while self._waiting and (before := self._waiting[0][0] - self._offset) <= len(text):
            pieces += [text[:before], self._waiting.popleft()[1]]
            text, self._offset = text[before:], self._offset + before
        self._offset += len(text)
        return self.parser.add("".join(pieces) + text, is_last=is_last)
