"""The configuration of one run of the speed benchmark."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvboost.bench.speed.workloads import NAMES

PARTS = ("race", "breakdown", "lengths", "models", "overheads", "accuracy", "startup")
WORKER_PEERS = ("openvino", "vllm")  # these run under interpreters of their own
PEERS = ("llama.cpp", "transformers", *WORKER_PEERS)
VLLM_DTYPES = {"bfloat16": 2, "float16": 2, "float32": 4}  # with their bytes
SIZES = tuple(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))


def _default_exports() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kvboost" / "exports"


@dataclass(frozen=True)
class Plan:
    """The parts, peer engines, workloads and sizes that a run covers."""

    parts: tuple[str, ...] = ("race", "breakdown")
    peers: tuple[str, ...] = ("llama.cpp", "transformers")
    workloads: tuple[str, ...] = NAMES
    rounds: int = 3
    passages: int = 11
    lengths: tuple[int, ...] = (30, 250, 1000, 4000, 8000)
    models: tuple[str, ...] = SIZES
    cached_tokens: tuple[int, ...] = (1_000_000, 10_000_000)
    turns: int = 8
    output_tokens: int = 128
    contenders_only: bool = False  # repeat only the peers that are near the fastest
    interpreters: Mapping[str, Path] = field(default_factory=dict)  # by worker peer
    exports: Path = field(default_factory=_default_exports)
    source_model: str | None = None  # the 16-bit checkpoint that a quantized model was made from
    vllm_dtypes: tuple[str, ...] = ("bfloat16", "float32")
    vllm_compiles: bool = True


QUICK = Plan(
    parts=("race", "breakdown", "lengths", "models", "overheads"),
    rounds=1,
    passages=2,
    lengths=(100,),
    models=SIZES[:1],
    cached_tokens=(100_000,),
    turns=3,
    output_tokens=8,
)
