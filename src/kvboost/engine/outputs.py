"""One reply, as it grows."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from kvboost.arrays import Ints
from kvboost.options import Generation
from kvboost.results import FinishReason, Logprob
from kvboost.sampling.detokenizer import Detokenizer
from kvboost.sampling.grammar import Grammar
from kvboost.sampling.logprobs import logprobs
from kvboost.sampling.sampler import Sampler


@dataclass(frozen=True)
class TokenDelta:
    """A token, and the text that became final with it, if any."""

    token: int
    text: str
    logprob: Logprob | None
    is_last: bool


class Reply:
    awaits_token = False  # from its caller, so that it wants no row yet

    def __init__(
        self,
        generation: Generation,
        text: Detokenizer,
        end_tokens: Collection[int],
        limit: int,
        grammar: Grammar | None = None,
    ) -> None:
        self.generation = generation
        self._sampler, self._grammar = Sampler(generation, grammar), grammar
        self._end_tokens = end_tokens
        self.limit = limit
        self.text = text
        self.tokens: list[int] = []
        self.times: list[float] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.first_logits: Tensor | None = None
        self.finish_reason: FinishReason | None = None

    def extend(self, logits: Tensor, history: Ints) -> TokenDelta:  # [vocabulary]
        token = self._sampler.choose(logits, history)
        if not self.tokens:
            self.first_logits = logits.clone()
        self.tokens.append(token)
        if (top := self.generation.logprobs) is not None:
            self.logprobs += logprobs(logits[None], [token], top)
        ended = token in self._end_tokens
        text = "" if ended else self.text.add(token)
        ended = ended or bool(self._grammar and self._grammar.is_complete)
        if ended or self.text.stopped or len(self.tokens) == self.limit:
            text += self.text.finish()
            self.finish_reason = "stop" if ended or self.text.stopped else "length"
        self.times.append(time.perf_counter())
        return TokenDelta(
            token, text, self.logprobs[-1] if self.logprobs else None, bool(self.finish_reason)
        )

    @property
    def scores_prompt(self) -> bool:
        return self.generation.prompt_logprobs is not None and not self.tokens

    def score(self, logits: Tensor, following: Ints) -> None:
        """`logits` is of the prompt's next rows: [rows, vocabulary]."""
        top = self.generation.prompt_logprobs or 0
        self.prompt_logprobs += logprobs(logits[: len(following)], following.tolist(), top)
