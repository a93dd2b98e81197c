"""From logits to a token."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvboost.arrays import Ints
from kvboost.errors import ModelError
from kvboost.options import Generation
from kvboost.sampling.grammar import Grammar


class Sampler:
    """One request's own, so that a seed gives the same reply whatever runs beside it."""

    def __init__(self, generation: Generation, grammar: Grammar | None = None) -> None:
        self._generation, self._grammar = generation, grammar
        self._shifts = dict(generation.logit_bias)  # by token, with the penalties so far
        self._chosen: set[int] = set()
        self._temperature = generation.temperature if generation.samples else 0.0
        self._penalty: Any = None
        if generation.repetition_penalty != 1:
            self._penalty = RepetitionPenaltyLogitsProcessor(generation.repetition_penalty)
        self._filters: list[Any] = []  # in the order of `transformers`
        if generation.top_k:
            self._filters.append(TopKLogitsWarper(generation.top_k))
        if generation.top_p < 1:
            self._filters.append(TopPLogitsWarper(generation.top_p))
        if generation.min_p:
            self._filters.append(MinPLogitsWarper(generation.min_p))
        seed = generation.seed
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    def choose(self, logits: Tensor, history: Ints) -> int:  # [vocabulary], on the CPU
        if not math.isfinite(logits.numpy().max()):
            raise ModelError(
                "the model's logits are not finite; if it runs in float16, try bfloat16"
            )
        token = self._draw(self._adjusted(logits, history))
        presence, frequency = self._generation.presence_penalty, self._generation.frequency_penalty
        if penalty := frequency + presence * (token not in self._chosen):
            self._shifts[token] = self._shifts.get(token, 0) - penalty
        self._chosen.add(token)
        if self._grammar:
            self._grammar.add(token)
        return token

    def _adjusted(self, logits: Tensor, history: Ints) -> Tensor:
        if self._penalty:
            logits = self._penalty(torch.tensor(history, dtype=torch.long)[None], logits[None])[0]
        if self._shifts:
            amounts = logits.new_tensor(list(self._shifts.values()))
            logits = logits.index_add(0, torch.tensor(list(self._shifts)), amounts)
        return (self._grammar.masked(logits) if self._grammar else logits)[None]

    def _draw(self, scores: Tensor) -> int:  # [1, vocabulary]
        if not self._temperature:
            return int(scores.numpy().argmax())
        # With the top score at 0, no temperature can overflow.
        scores = (scores.double() - scores.max()) / self._temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
