"""The sampler, which turns a step's logits into tokens and verifies draft tokens."""

import math
from typing import Any

import numpy as np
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
from kvboost.results import Logprob
from kvboost.sampling.grammar import Grammar
from kvboost.step import SampledToken, SamplerOutput, SamplingTask, StepOutput, StepPlan


def sample_batch(plan: StepPlan, output: StepOutput) -> list[SamplerOutput]:
    """Return a `SamplerOutput` for each sequence of the plan. A failure affects only its own."""
    return [
        _sample(scheduled.sampling, computed.logits)
        if scheduled.sampling and computed.logits is not None
        else SamplerOutput()
        for scheduled, computed in zip(plan.batch, output.batch, strict=True)
    ]


def _sample(task: SamplingTask, logits: Tensor) -> SamplerOutput:  # [logit rows, vocab]
    """Sample from each of the last rows in turn, for as long as the draft token was the same.

    Every token is drawn from the model's own logits. A draft token only decides whether the next
    row was worth computing, so speculative decoding changes neither greedy nor sampled output.
    """
    generation, drafts = task.generation, task.draft_tokens
    sampler, last_row = task.sampler, None
    tokens: list[SampledToken] = []
    prompt_logprobs: list[Logprob] = []
    failure = None
    try:
        sampler = sampler or Sampler(generation, task.grammar)
        last_row = logits[-1].clone() if task.returns_logits else None
        if task.prompt_targets is not None:
            top, targets = generation.prompt_logprobs or 0, task.prompt_targets.tolist()
            prompt_logprobs = [_logprob(*pair, top) for pair in zip(logits, targets, strict=False)]
        history = np.append(task.history, drafts).astype(np.int32) if drafts else task.history
        for number, row in enumerate(logits[-1 - len(drafts) :] if task.samples else ()):
            token = sampler.choose(row, history[: len(task.history) + number])
            logprob = None
            if generation.logprobs is not None:
                logprob = _logprob(row, token, generation.logprobs)
            tokens.append(SampledToken(token, logprob, sampler.grammar_is_complete))
            if sampler.grammar_is_complete or drafts[number : number + 1] != (token,):
                break
    except (Exception, KeyboardInterrupt) as error:
        failure = error
    return SamplerOutput(tuple(tokens), tuple(prompt_logprobs), last_row, sampler, failure)


def _logprob(logits: Tensor, token: int, top: int) -> Logprob:  # [vocab]
    scores = logits.log_softmax(-1)
    best = scores.topk(min(top, len(scores)))
    likeliest = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return Logprob(token, float(scores[token]), tuple(likeliest))


class Sampler:
    """One request's penalties, grammar position and random generator.

    Each request has its own, so that a seed gives the same output whatever else is in the batch.
    """

    def __init__(self, generation: Generation, grammar: Grammar | None = None) -> None:
        self._generation = generation
        self._matcher = grammar.start() if grammar else None
        self._biases = dict(generation.logit_bias)  # by token, less the penalties so far
        self._chosen: set[int] = set()
        self._temperature = generation.temperature if generation.samples else 0.0
        self._penalty: Any = None
        if generation.repetition_penalty != 1:
            self._penalty = RepetitionPenaltyLogitsProcessor(generation.repetition_penalty)
        self._filters: list[Any] = []  # in the order that `transformers` applies them
        if generation.top_k:
            self._filters.append(TopKLogitsWarper(generation.top_k))
        if generation.top_p < 1:
            self._filters.append(TopPLogitsWarper(generation.top_p))
        if generation.min_p:
            self._filters.append(MinPLogitsWarper(generation.min_p))
        seed = generation.seed
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    @property
    def grammar_is_complete(self) -> bool:
        return bool(self._matcher and self._matcher.is_complete)

    def choose(self, logits: Tensor, history: Ints) -> int:  # [vocab], on the CPU
        """Pick the next token, and update the penalties and the grammar with it."""
        if not math.isfinite(logits.numpy().max()):
            raise ModelError(
                "the model's logits are not finite; if it runs in float16, try bfloat16"
            )
        token = self._draw(self._adjust(logits, history))
        presence, frequency = self._generation.presence_penalty, self._generation.frequency_penalty
        if penalty := frequency + presence * (token not in self._chosen):
            self._biases[token] = self._biases.get(token, 0) - penalty
        self._chosen.add(token)
        if self._matcher:
            self._matcher.add(token)
        return token

    def _adjust(self, logits: Tensor, history: Ints) -> Tensor:
        if self._penalty:
            logits = self._penalty(torch.tensor(history, dtype=torch.long)[None], logits[None])[0]
        if self._biases:
            amounts = logits.new_tensor(list(self._biases.values()))
            logits = logits.index_add(0, torch.tensor(list(self._biases)), amounts)
        return (self._matcher.mask(logits) if self._matcher else logits)[None]

    def _draw(self, scores: Tensor) -> int:  # [1, vocab]
        if not self._temperature:
            return int(scores.numpy().argmax())
        # With the top score at 0, no temperature can overflow.
        scores = (scores.double() - scores.max()) / self._temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
