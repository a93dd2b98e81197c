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

WORKLOADS = "document", "rag"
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
    resolved, no_tiers = Options.resolve(options), Options.with_environment(options)
    no_tiers |= {"disk_cache_dir": None, "remote_cache": None}
    every = workloads(load_tokenizer(model, resolved), passages)
    salt, outcomes = os.urandom(16).hex(), []
    with TemporaryDirectory(prefix="kvboost-", dir=resolved.disk_cache_dir) as folder:
        tiers = {"disk": no_tiers | {"disk_cache_dir": folder}}
        if resolved.remote_cache:
            tiers["remote"] = no_tiers | {"remote_cache": resolved.remote_cache}
        all_tiers = tiers["disk"] | {"remote_cache": resolved.remote_cache}
        for workload in (each for each in every if each.name in WORKLOADS):
            report(f"{workload.name}: filling the tiers")
            request = workload, salt + workload.name
            cold, memory = in_new_process(_fill_tiers, model, all_tiers, *request)
            outcomes.append(_outcome("memory", workload, [memory], cold, memory))
            for name, tier_options in tiers.items():
                report(f"{workload.name}: loading from the {name} tier")
                runs = []
                for _ in range(rounds):
                    _drop_folder_from_page_cache(Path(folder))
                    runs.append(in_new_process(_after_restart, model, tier_options, *request))
                outcomes.append(_outcome(name, workload, runs, cold, memory))
    return outcomes


def _outcome(
    tier: str, workload: Workload, runs: list[Measurement], cold: Measurement, memory: Measurement
) -> Outcome:
    """Summarize a tier's runs, against a full prefill and a hit in memory."""
    ttft_ms = median(run.milliseconds for run in runs)
    return Outcome(
        tier=tier,
        workload=workload.name,
        prompt_tokens=runs[0].prompt_tokens,
        reused=runs[0].reused,
        ttft_ms=ttft_ms,
        speedup=cold.milliseconds / ttft_ms,
        same_logits=all(np.array_equal(run.logits, memory.logits) for run in runs),
    )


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


def _after_restart(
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
