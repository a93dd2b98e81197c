"""Measures TTFT in a new process, with KV loaded from a tier that another process filled."""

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
from kvboost.bench.processes import drop_from_page_cache, in_new_process
from kvboost.bench.speed.workloads import Workload, workloads
from kvboost.model import load_tokenizer
from kvboost.options import Generation, Options

TTL = 3600  # seconds for which the benchmark's text stays in a remote tier


@dataclass(frozen=True)
class Outcome:
    """The median TTFT of one workload, with its KV loaded from one tier."""

    tier: str
    workload: str
    prompt_tokens: int
    reused: float
    ttft_ms: float
    speedup: float  # over a full prefill
    same_logits: bool  # whether the logits equal those of a hit in memory


@dataclass(frozen=True)
class Measurement:
    """The TTFT and first-token logits of one request."""

    milliseconds: float
    prompt_tokens: int
    reused: float
    logits: Any


def restarts(
    model: str, options: dict[str, Any], passages: int, rounds: int, report: Callable[[str], None]
) -> list[Outcome]:
    """Time the `document` and `rag` workloads from memory and from each persistent tier.

    The disk tier is a temporary folder, inside `disk_cache_dir` if that is set.
    """
    resolved = Options.resolve(options)
    by_name = {
        workload.name: workload for workload in workloads(load_tokenizer(model, resolved), passages)
    }
    salt, outcomes = os.urandom(16).hex(), []
    with TemporaryDirectory(prefix="kvboost-", dir=resolved.disk_cache_dir) as folder:
        tiers = {"disk": {"disk_cache_dir": folder}}
        if resolved.remote_cache:
            tiers["remote"] = {"remote_cache": resolved.remote_cache}
        other_options = {
            k: v for k, v in options.items() if k not in ("disk_cache_dir", "remote_cache")
        }
        for workload in (by_name["document"], by_name["rag"]):
            report(f"{workload.name}: filling the tiers")
            request = workload, salt + workload.name
            all_tiers = other_options | {k: v for tier in tiers.values() for k, v in tier.items()}
            cold, memory = in_new_process(_fill_tiers, model, all_tiers, *request)
            by_tier = {"memory": [memory]}
            for name, tier in tiers.items():
                report(f"{workload.name}: loading from the {name} tier")
                for _ in range(rounds):
                    _drop_folder_from_page_cache(Path(folder))
                    by_tier.setdefault(name, []).append(
                        in_new_process(
                            _measure_after_restart, model, other_options | tier, *request
                        )
                    )
            for name, measurements in by_tier.items():
                ttft, first = median(run.milliseconds for run in measurements), measurements[0]
                same = all(np.array_equal(run.logits, memory.logits) for run in measurements)
                figures = first.prompt_tokens, first.reused, ttft, cold.milliseconds / ttft, same
                outcomes.append(Outcome(name, workload.name, *figures))
    return outcomes


def _fill_tiers(
    model: str, options: dict[str, Any], workload: Workload, salt: str
) -> list[Measurement]:
    """Store the workload's text in the tiers, and time a full prefill and a hit in memory."""
    with KVBoost.from_pretrained(model, **options) as engine:
        cold = _timed(engine, workload, salt, "baseline")
        for text in workload.seen:
            engine.warm(text, ttl=TTL, cache_salt=salt)
        engine.flush()
        return [cold, _timed(engine, workload, salt, "chunk_kv_reuse")]


def _measure_after_restart(
    model: str, options: dict[str, Any], workload: Workload, salt: str
) -> Measurement:
    """Load a new engine, and time the workload with only the tiers to draw on."""
    with KVBoost.from_pretrained(model, **options) as engine:
        return _timed(engine, workload, salt, "chunk_kv_reuse")


def _timed(engine: KVBoost, workload: Workload, salt: str, mode: str) -> Measurement:
    """Time the workload's prompt. Nothing is stored, so every round sees the same tiers."""
    start, client = time.perf_counter(), client_of(engine)
    generation = Generation.named({"max_new_tokens": 1, "mode": mode, "cache_salt": salt})
    sequence = client.inputs.for_generation(workload.prompts[0], generation, read_only=True)
    client.run([sequence])
    result, milliseconds = sequence.output.result(start), 1000 * (time.perf_counter() - start)
    logits = result.first_token_logits.numpy()
    return Measurement(milliseconds, result.prompt_tokens, result.kv_reuse_ratio, logits)


def _drop_folder_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            drop_from_page_cache(file.fileno())
