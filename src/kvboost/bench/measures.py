"""Names the machine behind a benchmark's figures."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvboost.api import KVBoost, client_of


def machine(engine: KVBoost) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "processor": named[1] if named else platform.processor() or platform.machine(),
        "device": str(engine.device),
        "kernels": engine.kernels,
        "threads": client_of(engine).runner.kernels.threads,
        **{name: version(name) for name in ("torch", "transformers")},
    }
