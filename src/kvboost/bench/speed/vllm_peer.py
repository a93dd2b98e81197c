"""The settings at which vLLM's CPU backend is benchmarked."""

import os
from pathlib import Path

from kvboost.bench.speed.plan import VLLM_DTYPES, Plan
from kvboost.bench.speed.worker import SCRIPTS, WorkerSpec

FAMILY = "vLLM"
BLOCK_TOKENS = 32  # only whole blocks are reused, and the default of 128 wastes more of a prefix


def vllm_specs(
    plan: Plan, checkpoint: Path, threads: int, longest: int, cache_bytes: int
) -> list[WorkerSpec]:
    """Return a spec for each setting. `cache_bytes` is the size of the KV cache at 16 bits."""
    python, compiles = plan.interpreters["vllm"], plan.vllm_compiles
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # With a scheduler process of its own, vLLM keeps one of the cores for that.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_NUM_THREADS": str(threads),
        "LD_PRELOAD": preloads(python),
        "KMP_BLOCKTIME": "5",
        "KMP_TPAUSE": "0",
    }
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == threads:
        environment["KMP_AFFINITY"] = "granularity=fine,compact"
    return [
        WorkerSpec(
            FAMILY,
            f"{dtype}, {'compiled' if compiles else 'eager'}",
            python,
            SCRIPTS / "vllm_engine.py",
            {
                "model": str(checkpoint),
                "dtype": dtype,
                "enforce_eager": not compiles,
                "block_size": BLOCK_TOKENS,
                "max_model_len": longest,
                "kv_cache_memory_bytes": cache_bytes * VLLM_DTYPES[dtype] // 2,
            },
            environment,
        )
        for dtype in plan.vllm_dtypes
    ]


def preloads(python: Path) -> str:
    """Return `LD_PRELOAD` with the allocator and OpenMP that vLLM asks for, where it has them."""
    patterns = ("lib/python*/site-packages/vllm/libs/libtcmalloc*.so*", "lib/libiomp5.so")
    found = (min(python.parent.parent.glob(pattern), default="") for pattern in patterns)
    return ":".join(str(x) for x in (*found, os.environ.get("LD_PRELOAD")) if x)
