"""Sums up a task's answers, with confidence intervals that pair each with its full read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, median

import numpy as np

from kvboost.bench.quality.cases import Case, names
from kvboost.bench.quality.run import Examiner
from kvboost.options import Options

RESAMPLES = 10_000


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], groups: Sequence[Hashable]) -> "Estimate":
        """By bootstrap. Values of one group are not independent, so they are drawn together."""
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        own = [numbers[group] for group in groups]
        sums, sizes = np.bincount(own, values), np.bincount(own)
        chance = np.random.default_rng(0)
        draws = (chance.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
        means = [sums[drawn].sum() / sizes[drawn].sum() for drawn in draws]
        return cls(fmean(values), *np.percentile(means, [2.5, 97.5]).tolist())

    @classmethod
    def of_share(cls, values: Sequence[bool], groups: Sequence[Hashable]) -> "Estimate":
        """No narrower than Wilson's interval, since a bootstrap of equal values has no width."""
        drawn, n = cls.of(values, groups), len(values)
        share, square = drawn.mean, 1.96**2
        centre = (n * share + square / 2) / (n + square)
        reach = sqrt(square * (n * share * (1 - share) + square / 4)) / (n + square)
        return cls(share, min(drawn.low, centre - reach), max(drawn.high, centre + reach))


@dataclass(frozen=True)
class Row:
    task: str
    cases: int
    strategy: str
    ratio: float
    full_score: float
    score: float
    difference: Estimate  # of each case's score from its full read's
    same: Estimate
    divergence: Estimate
    reused: float  # share of the prompt
    recomputed: float  # share of the tokens found
    repaired_tokens: float
    speedup: float | None  # of the first token
    stale: int | None  # answers with the old value, where the full read's has not


def rows_for(
    examiner: Examiner, task: str, cases: Sequence[Case], settings: Sequence[Options], timed: int
) -> list[Row]:
    """The first `timed` cases are also run one at a time, for the speed-up."""
    full, answers = examiner.answers(task, cases, settings)
    speedups = [examiner.speedups(task, case, settings) for case in cases[:timed]]
    full_scores = [case.score(text, text) for case, text in zip(cases, full, strict=True)]
    groups = [(case.corpus, case.context) for case in cases]
    rows = []
    for number, (setting, own) in enumerate(zip(settings, answers, strict=True)):
        trios = list(zip(cases, own, full, strict=True))
        scores = [case.score(answer.text, text) for case, answer, text in trios]
        stale = [
            names(case.stale, answer.text) and not names(case.stale, text)
            for case, answer, text in trios
            if case.stale
        ]
        rows.append(
            Row(
                task=task,
                cases=len(cases),
                strategy=setting.recompute_strategy,
                ratio=setting.recompute_ratio,
                full_score=fmean(full_scores),
                score=fmean(scores),
                difference=Estimate.of(
                    [a - b for a, b in zip(scores, full_scores, strict=True)], groups
                ),
                same=Estimate.of_share([answer.same for answer in own], groups),
                divergence=Estimate.of([answer.divergence for answer in own], groups),
                reused=fmean(answer.reused for answer in own),
                recomputed=fmean(answer.recomputed for answer in own),
                repaired_tokens=fmean(answer.repaired_tokens for answer in own),
                speedup=median(each[number] for each in speedups) if speedups else None,
                stale=sum(stale) if stale else None,
            )
        )
    return rows
