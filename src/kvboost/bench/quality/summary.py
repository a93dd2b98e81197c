"""Summarizes a task's answers, with confidence intervals paired against a full prefill."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, median

import numpy as np

from kvboost.bench.quality.cases import Case, mentions
from kvboost.bench.quality.run import Evaluator
from kvboost.options import Options
from kvboost.sampling.divergence import Agreement

RESAMPLES = 10_000
RESAMPLES_AT_ONCE = 100  # which bounds the memory for a task with many cases


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], groups: Sequence[Hashable]) -> "Estimate":
        """Estimate the mean of `values` by a cluster bootstrap.

        Values of one group are not independent, so whole groups are resampled.
        """
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        group_ids = [numbers[group] for group in groups]
        sums, sizes = np.bincount(group_ids, values), np.bincount(group_ids)
        rng = np.random.default_rng(0)
        shape = RESAMPLES_AT_ONCE, len(sums)
        draws = (rng.integers(len(sums), size=shape) for _ in range(RESAMPLES // RESAMPLES_AT_ONCE))
        means = [sums[drawn].sum(1) / sizes[drawn].sum(1) for drawn in draws]
        return cls(fmean(values), *np.percentile(means, [2.5, 97.5]).tolist())

    @classmethod
    def of_share(cls, values: Sequence[bool], groups: Sequence[Hashable]) -> "Estimate":
        """Estimate a proportion, with an interval no narrower than the Wilson interval.

        A bootstrap alone would give an interval of zero width when all values are equal.
        """
        bootstrap, n = cls.of(values, groups), len(values)
        share, z_squared = bootstrap.mean, 1.96**2
        centre = (n * share + z_squared / 2) / (n + z_squared)
        half_width = sqrt(z_squared * (n * share * (1 - share) + z_squared / 4)) / (n + z_squared)
        return cls(
            share, min(bootstrap.low, centre - half_width), max(bootstrap.high, centre + half_width)
        )


@dataclass(frozen=True)
class Loss:
    """The distance from a full prefill along its replies, given their tokens."""

    reply_divergence: Estimate
    same_top_token: float

    @classmethod
    def of(
        cls, agreements: Sequence[Agreement], groups: Sequence[Hashable], judged: list[int]
    ) -> "Loss":
        """Summarize the cases whose numbers are in `judged`."""
        divergences = [agreements[number].divergence for number in judged]
        same_top_token = fmean(agreements[number].same_top_token for number in judged)
        return cls(Estimate.of(divergences, [groups[n] for n in judged]), same_top_token)


@dataclass(frozen=True)
class TaskSummary:
    """The results of one task under one recompute strategy and ratio."""

    task: str
    cases: int
    strategy: str
    ratio: float
    full_score: float
    score: float
    difference: Estimate  # each case's score minus its score with a full prefill
    same: Estimate
    divergence: Estimate  # of the first token
    reused: float  # as a fraction of the prompt tokens
    recomputed: float  # as a fraction of the moved and repaired tokens
    repaired_tokens: float
    speedup: float | None  # in TTFT, over a full prefill
    stale: int | None  # answers that give the old value where a full prefill does not
    computed: float  # the fraction of all the prompts' tokens
    approximate: int  # cases that used moved text
    loss: Loss  # over those cases, or over all if there are none
    quantized_loss: Loss | None  # of the quantized model with no reuse, over the same cases


def summarize_task(
    evaluator: Evaluator, task: str, cases: Sequence[Case], settings: Sequence[Options], timed: int
) -> list[TaskSummary]:
    """Run a task's cases, and return a summary for each setting.

    The first `timed` cases are also run one at a time, to measure the TTFT speed-up.
    """
    references = evaluator.references(task, cases)
    full_texts = [reference.text for reference in references]
    answers = [evaluator.answers(task, cases, references, setting) for setting in settings]
    quantized = evaluator.quantized_agreements(task, cases, references)
    speedups = [evaluator.speedups(task, x, settings) for x in cases[:timed] if not x.is_of_trace]
    full_scores = [case.score(text, text) for case, text in zip(cases, full_texts, strict=True)]
    groups = [(case.corpus, case.context) for case in cases]
    summaries = []
    for number, (setting, setting_answers) in enumerate(zip(settings, answers, strict=True)):
        paired = list(zip(cases, setting_answers, full_texts, strict=True))
        scores = [case.score(answer.text, text) for case, answer, text in paired]
        stale = [
            mentions(case.stale, answer.text) and not mentions(case.stale, text)
            for case, answer, text in paired
            if case.stale
        ]
        approximate = [n for n, answer in enumerate(setting_answers) if not answer.exact]
        judged = approximate or [*range(len(cases))]
        agreements = [Agreement(x.reply_divergence, x.same_top_token) for x in setting_answers]
        lengths = [answer.prompt_tokens for answer in setting_answers]
        summaries.append(
            TaskSummary(
                task=task,
                cases=len(cases),
                strategy=setting.recompute_strategy,
                ratio=setting.recompute_ratio,
                full_score=fmean(full_scores),
                score=fmean(scores),
                difference=Estimate.of(
                    [a - b for a, b in zip(scores, full_scores, strict=True)], groups
                ),
                same=Estimate.of_share([answer.same for answer in setting_answers], groups),
                divergence=Estimate.of([answer.divergence for answer in setting_answers], groups),
                reused=fmean(answer.reused for answer in setting_answers),
                recomputed=fmean(answer.recomputed for answer in setting_answers),
                repaired_tokens=fmean(answer.repaired_tokens for answer in setting_answers),
                speedup=median(case_speedups[number] for case_speedups in speedups)
                if speedups
                else None,
                stale=sum(stale) if stale else None,
                computed=1 - fmean([answer.reused for answer in setting_answers], lengths),
                approximate=len(approximate),
                loss=Loss.of(agreements, groups, judged),
                quantized_loss=Loss.of(quantized, groups, judged) if quantized else None,
            )
        )
    return summaries
