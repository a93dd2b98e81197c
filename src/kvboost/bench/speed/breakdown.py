"""Where the time to a first token goes. The engine's own methods are timed as they run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from kvboost.api import KVBoost
from kvboost.bench.speed.contenders import Ours
from kvboost.bench.speed.race import Report
from kvboost.bench.speed.workloads import Workload
from kvboost.cache.manager import KVCacheManager
from kvboost.chat.prompts import PromptEncoder
from kvboost.engine import core, scheduler
from kvboost.engine.outputs import OutputState
from kvboost.engine.prefetch import Prefetcher
from kvboost.model import KVMover, ModelRunner
from kvboost.reuse import Repair, Selection

METHODS: dict[str, list[tuple[object, str]]] = {
    "tokenize": [(PromptEncoder, "encode")],
    "match": [
        (scheduler, "find_prefix"),
        (scheduler, "plan_moves"),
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
    workload: str
    prompt_tokens: int
    total: float  # milliseconds, as are the stages
    stages: dict[str, float]


def breakdowns(engine: KVBoost, workloads: Sequence[Workload], report: Report) -> list[Breakdown]:
    found = []
    for done, workload in enumerate(workloads):
        report(f"breakdown: {workload.name}", done / len(workloads))
        Ours(engine).prepare(workload)
        with stages_timed() as stages:
            tokens = engine.generate(workload.prompts[0], 1).prompt_tokens
        found.append(Breakdown(workload.name, tokens, sum(stages.values()), stages))
    return found


@contextmanager
def stages_timed() -> Iterator[dict[str, float]]:
    """Milliseconds in each stage, once the block ends. Nothing else may use an engine meanwhile."""
    stages = dict.fromkeys(STAGES, 0.0)

    depth = 0  # a timed function that another one calls counts toward the outer one's stage

    def timed(stage: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            nonlocal depth
            is_scoring = stage == "compute" and any(
                rows.early_exit or rows.segment.scored_queries for rows in arguments[1]
            )
            start, depth = time.perf_counter(), depth + 1
            result = method(*arguments, **named)
            if not (depth := depth - 1):
                stages["choose" if is_scoring else stage] += 1000 * (time.perf_counter() - start)
            return result

        return call

    with ExitStack() as patches:
        for stage, methods in METHODS.items():
            for kind, name in methods:
                patches.enter_context(patch.object(kind, name, timed(stage, getattr(kind, name))))
        start = time.perf_counter()
        yield stages
        stages["other"] = 1000 * (time.perf_counter() - start) - sum(stages.values())
