"""Breaks TTFT down by stage, by timing the engine's own methods as they run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from kvboost.api import KVBoost
from kvboost.bench.speed.comparison import Report
from kvboost.bench.speed.engines import KVBoostEngine
from kvboost.bench.speed.workloads import Workload
from kvboost.cache.manager import KVCacheManager
from kvboost.chat.prompts import PromptEncoder
from kvboost.engine import core, moving, scheduler
from kvboost.engine.outputs import OutputState
from kvboost.engine.prefetch import Prefetcher
from kvboost.model import KVMover, ModelRunner
from kvboost.reuse import Repair, Selection

METHODS: dict[str, list[tuple[object, str]]] = {
    "tokenize": [(PromptEncoder, "prepare")],
    "match": [
        (scheduler, "find_prefix"),
        (moving, "plan_moves"),
        (KVCacheManager, "moved_matches"),
    ],
    "load": [
        (KVCacheManager, "extend"),
        (Prefetcher, "start_next"),
        (Prefetcher, "wait"),
        (Prefetcher, "promote"),
    ],
    "rotate": [(KVMover, "move"), (KVMover, "sum_groups"), (KVMover, "shift_groups")],
    "choose": [(Selection, "__init__"), (Repair, "finish_rows")],  # and the scoring pass
    "compute": [(ModelRunner, "run")],
    "sample": [(core, "sample_batch"), (OutputState, "add_token")],
    "store": [(KVCacheManager, "store")],
}
STAGES = (*METHODS, "other")


@dataclass(frozen=True)
class Breakdown:
    """The time that one workload's request spends in each stage."""

    workload: str
    prompt_tokens: int
    total: float  # milliseconds, as are the stages
    stages: dict[str, float]


def breakdowns(engine: KVBoost, workloads: Sequence[Workload], report: Report) -> list[Breakdown]:
    """Time one request of each workload by stage, up to its first token."""
    results = []
    for done, workload in enumerate(workloads):
        report(f"breakdown: {workload.name}", done / len(workloads))
        KVBoostEngine(engine).prepare(workload)
        with stages_timed() as stages:
            tokens = engine.generate(workload.prompts[0], 1).prompt_tokens
        results.append(Breakdown(workload.name, tokens, sum(stages.values()), stages))
    return results


@contextmanager
def stages_timed() -> Iterator[dict[str, float]]:
    """Yield a dict that holds the milliseconds spent in each stage once the block ends.

    The methods are patched for the whole process, so nothing else may use an engine meanwhile.
    """
    stages = dict.fromkeys(STAGES, 0.0)

    depth = 0  # a timed function that another one calls counts toward the outer one's stage

    def timed(stage: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal depth
            is_scoring = stage == "compute" and any(
                rows.early_exit or rows.segment.scored_queries for rows in arguments[1]
            )
            start, depth = time.perf_counter(), depth + 1
            result = method(*arguments, **keywords)
            if not (depth := depth - 1):
                stages["choose" if is_scoring else stage] += 1000 * (time.perf_counter() - start)
            return result

        return call

    with ExitStack() as patches:
        for stage, methods in METHODS.items():
            for owner, name in methods:
                patches.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        start = time.perf_counter()
        yield stages
        stages["other"] = 1000 * (time.perf_counter() - start) - sum(stages.values())
