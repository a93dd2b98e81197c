"""Sums up a task's answers, with confidence intervals that pair each with its full read."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from kvboost.bench.quality.cases import Case, names
from kvboost.bench.quality.run import Examiner
from kvboost.options import Options

RESAMPLES = 10_000


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 95% interval by bootstrap over the cases."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        chance, given = np.random.default_rng(0), np.array(values, float)
        means = [chance.choice(given, len(given)).mean() for _ in range(RESAMPLES)]
        return cls(fmean(values), *np.percentile(means, [2.5, 97.5]).tolist())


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
                difference=Estimate.of([a - b for a, b in zip(scores, full_scores, strict=True)]),
                same=Estimate.of([answer.same for answer in own]),
                divergence=Estimate.of([answer.divergence for answer in own]),
                reused=fmean(answer.reused for answer in own),
                recomputed=fmean(answer.recomputed for answer in own),
                repaired_tokens=fmean(answer.repaired_tokens for answer in own),
                speedup=median(each[number] for each in speedups) if speedups else None,
                stale=sum(stale) if stale else None,
            )
        )
    return rows
