"""Describes the machine and the library versions that a benchmark ran on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvboost.api import KVBoost, client_of


def machine(engine: KVBoost) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model_name = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "processor": model_name[1] if model_name else platform.processor() or platform.machine(),
        "device": str(engine.device),
        "kernels": engine.kernels,
        "threads": client_of(engine).runner.kernels.threads,
        **{name: version(name) for name in ("torch", "transformers")},
    }
