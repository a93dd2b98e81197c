"""Where the time to a first token goes. The engine's own methods are timed as they run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from kvboost.bench.speed.contenders import Ours
from kvboost.bench.speed.race import Report
from kvboost.bench.speed.workloads import Workload
from kvboost.decode import Reply
from kvboost.engine import KVBoost, sequence
from kvboost.engine.admission import Admission
from kvboost.engine.cache import Cache
from kvboost.engine.loading import Loader
from kvboost.engine.running import Running
from kvboost.model import Mover, Runner
from kvboost.reuse import Repair
from kvboost.text import PromptEncoder

METHODS: dict[str, list[tuple[type, str]]] = {
    "tokenize": [(PromptEncoder, "encode")],
    "match": [(Cache, "prefix"), (Admission, "_plan")],
    "load": [(Running, "take"), (Loader, "look_ahead"), (Loader, "wait"), (Loader, "promote")],
    "rotate": [(Mover, "move"), (sequence.Sequence, "correct")],
    "choose": [(Repair, "__init__"), (sequence.Sequence, "advance")],  # and the passes of a trial
    "compute": [(Runner, "run")],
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
            is_trial = stage == "compute" and any(r.shallow or r.segment.watched for r in given[0])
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
