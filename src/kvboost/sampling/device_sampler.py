"""Samples all of a step's rows together on the device, while the logits stay there.

The host prepares the penalties, grammar masks and random numbers while the forward pass runs. It
then waits once, for the token ids and for any log-probabilities that were asked for. The reference
is `sampler.py`, which draws from the same distributions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.errors import ModelError
from kvboost.kernels.devices import download, indices, upload
from kvboost.options import Generation
from kvboost.results import Logprob
from kvboost.sampling.sampler import NO_CANDIDATE, NOT_FINITE, Draw, Sampler
from kvboost.step import SampledToken, SamplerOutput, SamplingTask

# Weights are integers up to this, because a GPU's cumulative sum of floats varies between runs.
WEIGHT_SCALE = 2.0**40
MAX_DRAWN_ROWS = 32  # at a time, which bounds the memory of sorting
TEMPERATURE_RANGE = 1e-30, 1e30  # that float32 can divide by


class _Row(NamedTuple):
    generation: Generation
    history: Ints  # the tokens before this one
    draw: Draw


@dataclass
class _Job:
    task: SamplingTask
    logits: Tensor  # [logit rows, vocab]
    sampler: Sampler | None = None
    rows: list[_Row] = field(default_factory=list)
    first: int = 0  # the number of its first row in the batch
    error: BaseException | None = None

    @property
    def sampled_logits(self) -> Tensor:
        return self.logits[-1 - len(self.task.draft_tokens) :][: len(self.rows)]


Results = dict[tuple[str, int], list[Tensor]]  # by their kind, and by the number of their job


@torch.inference_mode()
def sample_on_device(work: Sequence[tuple[SamplingTask, Tensor]]) -> list[SamplerOutput]:
    """Do what `sample_on_host` does, for each task and its logits."""
    jobs, first = [_prepare(*each) for each in work], 0
    for job in jobs:
        job.first, first = first, first + len(job.rows)
    try:
        results: Results | None = _download(_queue_work(jobs), jobs[0].logits)
    except (Exception, KeyboardInterrupt) as error:
        if len(jobs) == 1 or not isinstance(error, torch.OutOfMemoryError):
            return [SamplerOutput(error=error) for _ in jobs]
        results = None
    if results is None:  # each may still fit alone, and no sampler's state has changed
        return [sample_on_device([each])[0] for each in work]
    chosen = [*zip(*(x.tolist() for x in results.get(("chosen", 0), ())), strict=True)]
    return [_finish(job, number, chosen, results) for number, job in enumerate(jobs)]


def _prepare(task: SamplingTask, logits: Tensor) -> _Job:
    job, drafts, known = _Job(task, logits), task.draft_tokens, len(task.history)
    try:
        job.sampler = task.sampler or Sampler(task.generation, task.grammar)
        draws = job.sampler.draws(drafts, logits.shape[1]) if task.samples else []
    except (Exception, KeyboardInterrupt) as error:
        job.error = error
        return job
    history = np.append(task.history, drafts) if drafts else task.history
    job.rows = [_Row(task.generation, history[: known + n], draw) for n, draw in enumerate(draws)]
    return job


def _queue_work(jobs: Sequence[_Job]) -> Results:
    """Queue all the work on the device, and return the tensors that the host needs."""
    results: Results = {}
    if rows := [row for job in jobs for row in job.rows]:
        results["chosen", 0] = _choose(torch.cat([job.sampled_logits for job in jobs]), rows)
    for number, job in enumerate(jobs):
        task, generation = job.task, job.task.generation
        if job.rows and generation.logprobs is not None:
            tokens = results["chosen", 0][0][job.first : job.first + len(job.rows)]
            results["logprobs", number] = _logprobs(job.sampled_logits, tokens, generation.logprobs)
        if task.prompt_targets is not None:
            targets = indices(task.prompt_targets[: len(job.logits)], job.logits.device)
            top = generation.prompt_logprobs or 0
            results["prompt", number] = _logprobs(job.logits[: len(targets)], targets, top)
        if task.returns_logits:
            results["logits", number] = [job.logits[-1]]
    return results


def _download(results: Results, logits: Tensor) -> Results:
    """Copy the results to the host. With none, still wait for the pass, which is being timed."""
    copies = iter(download([x for parts in results.values() for x in parts] or [logits[:0]]))
    return {key: [next(copies) for _ in parts] for key, parts in results.items()}


def _finish(
    job: _Job, number: int, chosen: list[tuple[int, float, float]], results: Results
) -> SamplerOutput:
    """Accept a sequence's tokens, for as long as each was the draft token."""
    sampler, error, tokens = job.sampler, job.error, []
    logprobs = _as_logprobs(results.get(("logprobs", number)))
    try:
        for n, (token, top_logit, top_score) in enumerate(chosen[job.first :][: len(job.rows)]):
            assert sampler
            if not math.isfinite(top_logit):
                raise ModelError(NOT_FINITE)
            if job.task.generation.samples and not math.isfinite(top_score):
                raise ModelError(NO_CANDIDATE)
            sampler.accept(token)
            logprob = logprobs[n] if logprobs else None
            tokens.append(SampledToken(token, logprob, sampler.grammar_is_complete))
            if job.task.draft_tokens[n : n + 1] != (token,):
                break
    except (Exception, KeyboardInterrupt) as failure:
        error = failure
    # The caller keeps the logits, so it gets an ordinary tensor in memory that is not pinned.
    with torch.inference_mode(False):
        logits = results["logits", number][0].clone() if job.task.returns_logits else None
    prompt_logprobs = _as_logprobs(results.get(("prompt", number)))
    return SamplerOutput(tuple(tokens), tuple(prompt_logprobs), logits, sampler, error)


def _choose(scores: Tensor, rows: Sequence[_Row]) -> list[Tensor]:  # [rows, vocab], overwritten
    """Return each row's token, and its highest score before and after the penalties and masks."""
    top_logits, tokens = scores.max(1)
    top_scores = top_logits
    if _adjust(scores, rows):
        top_scores, tokens = scores.max(1)
    drawn = [number for number, row in enumerate(rows) if row.generation.samples]
    for start in range(0, len(drawn), MAX_DRAWN_ROWS):
        numbers = drawn[start : start + MAX_DRAWN_ROWS]
        at = indices(numbers, scores.device)
        tokens[at] = _draw(scores[at] - top_scores[at, None], [rows[n] for n in numbers])
    return [tokens, top_logits, top_scores]


def _adjust(scores: Tensor, rows: Sequence[_Row]) -> bool:
    """Apply the penalties, biases and grammar masks in place, and return whether there were any."""
    flat, vocab_size, device = scores.view(-1), scores.shape[1], scores.device
    penalized = [(n, row) for n, row in enumerate(rows) if row.generation.repetition_penalty != 1]
    if penalized:  # a token that occurs twice is given the same value twice
        at = indices(np.concatenate([row.history + n * vocab_size for n, row in penalized]), device)
        penalties = [row.generation.repetition_penalty for _, row in penalized]
        counts = [len(row.history) for _, row in penalized]
        penalty, seen = upload(np.repeat(penalties, counts), device, np.float32), flat[at]
        flat[at] = torch.where(seen < 0, seen * penalty, seen / penalty)
    biases = {
        n * vocab_size + token: bias
        for n, row in enumerate(rows)
        for token, bias in row.draw.biases.items()
    }
    if biases:
        at, amounts = indices([*biases], device), upload([*biases.values()], device, np.float32)
        flat.index_add_(0, at, amounts)
    masks = {n: row.draw.allowed for n, row in enumerate(rows) if row.draw.allowed is not None}
    if masks:
        at, allowed = indices([*masks], device), upload(torch.stack([*masks.values()]), device)
        scores[at] = scores[at].where(allowed, -torch.inf)
    return bool(penalized or biases or masks)


def _draw(scores: Tensor, rows: Sequence[_Row]) -> Tensor:  # [rows, vocab], each with a top of 0
    """Draw a token for each row, after top-k, top-p and min-p. No row depends on another."""
    vocab_size = scores.shape[1]
    settings = [
        (
            np.clip(x.temperature, *TEMPERATURE_RANGE),
            min(x.top_k or vocab_size, vocab_size),
            x.top_p,
            x.min_p,
            draw.uniform,
        )
        for x, _, draw in rows
    ]
    on_device = upload(settings, scores.device, np.float64)
    temperature, top_k, top_p, min_p, uniform = on_device.split(1, 1)
    weights = (scores / temperature.float()).exp_().mul_(WEIGHT_SCALE).long()
    if any(row.generation.top_k or row.generation.top_p < 1 for row in rows):
        ranked, order = scores.sort(dim=1, descending=True, stable=True)
        last = ranked.gather(1, top_k.long() - 1)
        kept = weights.gather(1, order).mul_(ranked >= last)
        totals = kept.cumsum(1)
        nucleus = (top_p * totals[:, -1:]).ceil_().long().clamp_(min=1)
        weights.scatter_(1, order, kept * (totals - kept < nucleus))
    if any(row.generation.min_p for row in rows):
        weights *= weights >= (min_p * WEIGHT_SCALE).long()
    totals = weights.cumsum(1)
    point = (uniform * totals[:, -1:]).long()
    return torch.searchsorted(totals, point, right=True)[:, 0].clamp_(max=vocab_size - 1)


def _logprobs(logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:  # [rows, vocab]
    scores = logits.log_softmax(1)
    best = scores.topk(min(top, scores.shape[1]))
    return [tokens, scores.gather(1, tokens[:, None])[:, 0], best.indices, best.values]


def _as_logprobs(parts: list[Tensor] | None) -> list[Logprob]:
    return [
        Logprob(token, logprob, tuple(zip(likeliest, values, strict=True)))
        for token, logprob, likeliest, values in zip(
            *(x.tolist() for x in parts or ()), strict=True
        )
    ]
