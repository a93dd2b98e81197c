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


class Sampler:
    """One request's own, so that a seed gives the same reply whatever runs beside it."""

    def __init__(self, generation: Generation) -> None:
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
        scores = logits[None]
        if self._penalty:
            scores = self._penalty(torch.tensor(history, dtype=torch.long)[None], scores)
        if not self._temperature:
            return int(scores.numpy().argmax())
        # With the top score at 0, no temperature can overflow.
        scores = (scores.double() - scores.max()) / self._temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
