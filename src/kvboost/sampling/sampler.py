"""One request's sampler, which turns logits on the host into tokens and verifies draft tokens."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from kvboost.arrays import Ints
from kvboost.errors import ModelError
from kvboost.options import Generation
from kvboost.results import Logprob
from kvboost.sampling.grammar import Grammar
from kvboost.step import SampledToken, SamplerOutput, SamplingTask

Doubles = NDArray[np.float64]

NOT_FINITE = "the model's logits are not finite; if it runs in float16, try bfloat16"
NO_CANDIDATE = "no token can be sampled; check `logit_bias` and the penalties"


class Draw(NamedTuple):
    """What a request's state adds to its options, when a device samples one of its tokens."""

    biases: dict[int, float]
    allowed: Tensor | None  # [vocab], bool
    uniform: float  # a random number in [0, 1)


def sample_on_host(task: SamplingTask, logits: Tensor) -> SamplerOutput:  # [logit rows, vocab]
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
        self._num_chosen = 0
        self._temperature = generation.temperature if generation.samples else 0.0
        self._penalty: Any = None
        if generation.repetition_penalty != 1:
            self._penalty = RepetitionPenaltyLogitsProcessor(generation.repetition_penalty)
        seed = generation.seed
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    @property
    def grammar_is_complete(self) -> bool:
        return bool(self._matcher and self._matcher.is_complete)

    def choose(self, logits: Tensor, history: Ints) -> int:  # [vocab], on the CPU
        """Pick the next token, and update the penalties and the grammar with it."""
        if not math.isfinite(logits.numpy().max()):
            raise ModelError(NOT_FINITE)
        token = self._draw(self._adjust(logits, history))
        self.accept(token)
        return token

    def draws(self, draft_tokens: tuple[int, ...], vocab_size: int) -> list[Draw]:
        """Describe the next draw, and the one after each draft token that could be accepted."""
        draws, ahead = [self._next_draw(vocab_size)], self._fork() if draft_tokens else self
        for token in draft_tokens:
            if (allowed := draws[-1].allowed) is not None and not allowed[token]:
                break
            ahead.accept(token)
            if ahead.grammar_is_complete:
                break
            draws.append(ahead._next_draw(vocab_size))  # noqa: SLF001
        return draws

    def accept(self, token: int) -> None:
        """Update the penalties and the grammar with a token that was chosen."""
        self._num_chosen += 1
        presence, frequency = self._generation.presence_penalty, self._generation.frequency_penalty
        if penalty := frequency + presence * (token not in self._chosen):
            self._biases[token] = self._biases.get(token, 0) - penalty
        self._chosen.add(token)
        if self._matcher:
            self._matcher.add(token)

    def _next_draw(self, vocab_size: int) -> Draw:
        """A seeded number depends on the token's place alone, so a rejected draft uses up none."""
        uniform, seed = 0.0, self._generation.seed
        if self._temperature and seed is None:
            uniform = float(torch.rand((), dtype=torch.float64))
        elif self._temperature and seed is not None:
            uniform = np.random.default_rng([seed, self._num_chosen]).random()
        allowed = self._matcher.allowed(vocab_size) if self._matcher else None
        return Draw(dict(self._biases), allowed, uniform)

    def _fork(self) -> "Sampler":
        fork = copy.copy(self)
        state = {"_biases": dict(self._biases), "_chosen": set(self._chosen)}
        vars(fork).update(state, _matcher=self._matcher and self._matcher.copy())
        return fork

    def _adjust(self, logits: Tensor, history: Ints) -> Tensor:
        if self._penalty:
            logits = self._penalty(torch.tensor(history, dtype=torch.long)[None], logits[None])[0]
        if self._biases:
            amounts = logits.new_tensor(list(self._biases.values()))
            logits = logits.index_add(0, torch.tensor(list(self._biases)), amounts)
        if self._matcher:
            logits = logits.masked_fill(~self._matcher.allowed(len(logits)), -torch.inf)
        return logits

    def _draw(self, logits: Tensor) -> int:  # [vocab]
        scores = logits.numpy()
        if not self._temperature:
            return int(scores.argmax())
        generation, generator = self._generation, self._generator
        tokens, weights, ties_to_drop = _candidates(scores, self._temperature, generation)
        if generator is None:
            if ties_to_drop:
                weights[np.flatnonzero(weights == weights.min())[:ties_to_drop]] = 0
            totals = torch.from_numpy(weights).cumsum(0).numpy()
            point = (1 - float(torch.rand((), dtype=torch.float64))) * totals[-1]
            return int(tokens[totals.searchsorted(point)])
        # A seed gives the tokens of `torch.multinomial`, which draws for the whole vocabulary.
        uniform = torch.rand(len(scores), dtype=torch.float64, generator=generator).numpy()
        uniform = uniform[tokens] if len(tokens) < len(scores) else uniform
        index = _exponential_race(weights, uniform)
        if ties_to_drop and weights[index] == weights.min():
            # Whether this token is one of the dropped ties depends on PyTorch's unstable sort.
            kept = _kept_by_transformers(logits, self._temperature, generation)[tokens]
            tokens, index = tokens[kept], _exponential_race(weights[kept], uniform[kept])
        return int(tokens[index])


def _candidates(
    scores: NDArray[Any], temperature: float, generation: Generation
) -> tuple[NDArray[np.intp], Doubles, int]:
    """Return the tokens that pass top-k, top-p and min-p, and their weights, the largest being 1.

    The filters apply in the order that `transformers` has, each to what the last one left. Where
    top-p cuts through equal weights, all are returned, and the third result is how many must go.
    """
    top = float(scores.max())
    if not math.isfinite(top):
        raise ModelError(NO_CANDIDATE)
    cutoff = -math.inf
    if 0 < generation.top_k < len(scores):
        cutoff = np.partition(scores, -generation.top_k)[-generation.top_k]
    if generation.min_p and generation.top_p == 1:  # a loose bound, which saves exponentials
        cutoff = max(float(cutoff), top + temperature * (math.log(generation.min_p) - 1))
    if cutoff > -math.inf:
        tokens = np.flatnonzero(scores >= np.float64(cutoff))
        scores = scores[tokens]
    else:
        tokens = np.arange(len(scores))
    # With the top score at 0, no temperature can overflow.
    weights = torch.from_numpy(scores.astype(np.float64)).sub_(top).div_(temperature).exp_().numpy()
    least, ties_to_drop = _nucleus(weights, generation.top_p) if generation.top_p < 1 else (0.0, 0)
    if generation.min_p > least:
        least, ties_to_drop = generation.min_p, 0
    if least:
        kept = np.flatnonzero(weights >= least)
        tokens, weights = tokens[kept], weights[kept]
    return tokens, weights, ties_to_drop


def _nucleus(weights: Doubles, top_p: float) -> tuple[float, int]:
    """Return the least weight that top-p keeps, and how many equal weights it drops."""
    total = weights.sum()
    droppable = (1 - top_p) * total
    # The weights under this bound add up to less than may be dropped, so they need no sorting.
    large = np.sort(weights[weights >= min(droppable / len(weights), 1)])
    small_total = total - large.sum() if len(large) < len(weights) else 0
    dropped = (small_total + large[:-1].cumsum()).searchsorted(droppable, "right")
    return float(large[dropped]), int(dropped - large.searchsorted(large[dropped]))


def _kept_by_transformers(
    logits: Tensor, temperature: float, generation: Generation
) -> NDArray[np.bool_]:
    """Return which tokens pass top-k and top-p in `transformers`, which sorts the vocabulary."""
    scores: Any = (logits[None].double() - logits.max()) / temperature
    no_history: Any = None
    if generation.top_k:
        scores = TopKLogitsWarper(generation.top_k)(no_history, scores)
    scores = TopPLogitsWarper(generation.top_p)(no_history, scores)
    return np.asarray(scores[0].isfinite())


def _exponential_race(weights: Doubles, uniform: Doubles) -> int:
    """Draw an index: that of the least `exponential / weight`, with exponentials from `uniform`.

    An exponential is at least its uniform number, so few can beat the one of weight 1. Only those
    need a logarithm.
    """
    to_beat = -math.log1p(-uniform[weights.argmax()])
    rivals = np.flatnonzero(uniform <= to_beat * weights)
    return int(rivals[(-np.log1p(-uniform[rivals]) / weights[rivals]).argmin()])
