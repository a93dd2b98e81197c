"""The first token of a new process, from a tier that another process filled."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from kvboost.api import KVBoost, client_of
from kvboost.bench.processes import forget_pages, in_new_process
from kvboost.bench.speed.workloads import Workload, workloads
from kvboost.model import load_tokenizer
from kvboost.options import Generation, Options

TTL = 3600  # seconds for which the benchmark's text stays in a remote tier


@dataclass(frozen=True)
class Outcome:
    tier: str
    workload: str
    prompt_tokens: int
    reused: float
    ttft_ms: float
    speedup: float  # over a read of the whole prompt
    same_logits: bool  # as from memory


@dataclass(frozen=True)
class Answer:
    milliseconds: float
    prompt_tokens: int
    reused: float
    logits: Any


def restarts(
    model: str, options: dict[str, Any], passages: int, rounds: int, report: Callable[[str], None]
) -> list[Outcome]:
    """The disk is a temporary folder, within `disk_cache_dir` if that is set."""
    own = Options.resolve(options)
    named = {each.name: each for each in workloads(load_tokenizer(model, own), passages)}
    salt, outcomes = os.urandom(16).hex(), []
    with TemporaryDirectory(prefix="kvboost-", dir=own.disk_cache_dir) as folder:
        tiers = {"disk": {"disk_cache_dir": folder}}
        tiers |= {"remote": {"remote_cache": own.remote_cache}} if own.remote_cache else {}
        rest = {k: v for k, v in options.items() if k not in ("disk_cache_dir", "remote_cache")}
        for workload in (named["document"], named["rag"]):
            report(f"{workload.name}: filling the tiers")
            asked = workload, salt + workload.name
            everywhere = rest | {k: v for tier in tiers.values() for k, v in tier.items()}
            cold, memory = in_new_process(_fill, model, everywhere, *asked)
            found = {"memory": [memory]}
            for name, tier in tiers.items():
                report(f"{workload.name}: from the {name} cache")
                for _ in range(rounds):
                    _forget_pages(Path(folder))
                    found.setdefault(name, []).append(
                        in_new_process(_ask, model, rest | tier, *asked)
                    )
            for name, answers in found.items():
                ttft, first = median(each.milliseconds for each in answers), answers[0]
                same = all(np.array_equal(each.logits, memory.logits) for each in answers)
                figures = first.prompt_tokens, first.reused, ttft, cold.milliseconds / ttft, same
                outcomes.append(Outcome(name, workload.name, *figures))
    return outcomes


def _fill(model: str, options: dict[str, Any], workload: Workload, salt: str) -> list[Answer]:
    with KVBoost.from_pretrained(model, **options) as engine:
        cold = _timed(engine, workload, salt, "baseline")
        for text in workload.seen:
            engine.warm(text, ttl=TTL, cache_salt=salt)
        engine.flush()
        return [cold, _timed(engine, workload, salt, "chunk_kv_reuse")]


def _ask(model: str, options: dict[str, Any], workload: Workload, salt: str) -> Answer:
    with KVBoost.from_pretrained(model, **options) as engine:
        return _timed(engine, workload, salt, "chunk_kv_reuse")


def _timed(engine: KVBoost, workload: Workload, salt: str, mode: str) -> Answer:
    """It stores nothing, so that every round meets the same tiers."""
    start, client = time.perf_counter(), client_of(engine)
    generation = Generation.named({"max_new_tokens": 1, "mode": mode, "cache_salt": salt})
    sequence = client.inputs.for_generation(workload.prompts[0], generation, read_only=True)
    client.run([sequence])
    result, milliseconds = sequence.output.result(start), 1000 * (time.perf_counter() - start)
    logits = result.first_token_logits.numpy()
    return Answer(milliseconds, result.prompt_tokens, result.kv_reuse_ratio, logits)


def _forget_pages(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            forget_pages(file.fileno())
