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
from kvboost.engine import sequence
from kvboost.engine.outputs import Reply
from kvboost.engine.prefetch import Loader
from kvboost.engine.running import Running
from kvboost.engine.scheduler import Admission
from kvboost.model import KVMover, ModelRunner
from kvboost.reuse import Repair

METHODS: dict[str, list[tuple[type, str]]] = {
    "tokenize": [(PromptEncoder, "encode")],
    "match": [(KVCacheManager, "prefix"), (Admission, "_plan")],
    "load": [(Running, "take"), (Loader, "look_ahead"), (Loader, "wait"), (Loader, "promote")],
    "rotate": [(KVMover, "move"), (sequence.Sequence, "correct")],
    "choose": [(Repair, "__init__"), (sequence.Sequence, "advance")],  # and the passes of a trial
    "compute": [(ModelRunner, "run")],
    "sample": [(Reply, "extend")],
    "store": [(Running, "store")],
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

    def timed(stage: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(own: Any, *given: Any, **named: Any) -> Any:
            is_trial = stage == "compute" and any(
                r.early_exit or r.segment.scored_queries for r in given[0]
            )
            start = time.perf_counter()
            result = method(own, *given, **named)
            stages["choose" if is_trial else stage] += 1000 * (time.perf_counter() - start)
            return result

        return call

    with ExitStack() as patches:
        for stage, methods in METHODS.items():
            for kind, name in methods:
                patches.enter_context(patch.object(kind, name, timed(stage, getattr(kind, name))))
        start = time.perf_counter()
        yield stages
        stages["other"] = 1000 * (time.perf_counter() - start) - sum(stages.values())
