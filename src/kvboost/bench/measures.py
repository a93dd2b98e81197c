"""What the benchmarks share: the distance between two answers, and the machine's name."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvboost.engine import KVBoost


def divergence(full: Tensor, other: Tensor) -> float:  # logits: [vocabulary]
    """KL(full || other), in nats."""
    p, q = full.double().log_softmax(-1), other.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum())


def machine(engine: KVBoost) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "processor": named[1] if named else platform.processor() or platform.machine(),
        "device": str(engine.device),
        "kernels": engine.kernels,
        "threads": torch.get_num_threads(),
        "torch": version("torch"),
        "transformers": version("transformers"),
    }
