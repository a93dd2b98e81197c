"""One reply, as it grows."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from kvboost.arrays import Ints
from kvboost.decode.sampler import Sampler
from kvboost.options import Generation
from kvboost.results import FinishReason
from kvboost.text import ReplyText


@dataclass(frozen=True)
class Piece:
    """A token, and the text that became final with it, if any."""

    token: int
    text: str


class Reply:
    def __init__(
        self, generation: Generation, text: ReplyText, end_tokens: Collection[int], limit: int
    ) -> None:
        self.generation = generation
        self._sampler = Sampler(generation)
        self._end_tokens = end_tokens
        self.limit = limit
        self.text = text
        self.tokens: list[int] = []
        self.times: list[float] = []
        self.first_logits: Tensor | None = None
        self.finish_reason: FinishReason | None = None

    def extend(self, logits: Tensor, history: Ints) -> Piece:  # [vocabulary]
        token = self._sampler.choose(logits, history)
        if not self.tokens:
            self.first_logits = logits.clone()
        self.tokens.append(token)
        ended = token in self._end_tokens
        text = "" if ended else self.text.add(token)
        if ended or self.text.stopped or len(self.tokens) == self.limit:
            text += self.text.finish()
            self.finish_reason = "stop" if ended or self.text.stopped else "length"
        self.times.append(time.perf_counter())
        return Piece(token, text)
