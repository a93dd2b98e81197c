"""The configuration of one run of the speed benchmark."""

from dataclasses import dataclass

from kvboost.bench.speed.workloads import NAMES

PARTS = ("race", "breakdown", "lengths", "models", "overheads")
PEERS = ("llama.cpp", "transformers")
SIZES = tuple(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))


@dataclass(frozen=True)
class Plan:
    """The parts, peer engines, workloads and sizes that a run covers."""

    parts: tuple[str, ...] = ("race", "breakdown")
    peers: tuple[str, ...] = PEERS
    workloads: tuple[str, ...] = NAMES
    rounds: int = 3
    passages: int = 11
    lengths: tuple[int, ...] = (30, 250, 1000, 4000, 8000)
    models: tuple[str, ...] = SIZES
    cached_tokens: tuple[int, ...] = (1_000_000, 10_000_000)
    turns: int = 8
    output_tokens: int = 128


QUICK = Plan(
    parts=PARTS,
    rounds=1,
    passages=2,
    lengths=(100,),
    models=SIZES[:1],
    cached_tokens=(100_000,),
    turns=3,
    output_tokens=8,
)
