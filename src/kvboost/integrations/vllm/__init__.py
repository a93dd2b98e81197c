"""A KV connector that gives vLLM exact and moved text. `docs/vllm.md` is its manual.

Only `connector.py` imports vLLM, so the rest runs and is tested without it.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "KVBoostConnector":
        from kvboost.integrations.vllm.connector import KVBoostConnector

        return KVBoostConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
