"""Reuse a language model's KV cache wherever text stands in the prompt."""

from typing import TYPE_CHECKING

from kvboost.errors import (
    BudgetError,
    ClosedError,
    ContextLengthError,
    KVBoostError,
    ModelError,
    OptionError,
    PromptError,
    StorageError,
    UnsupportedError,
)
from kvboost.options import ChunkStrategy, Eviction, GenerationMode, RecomputeStrategy, Speculation
from kvboost.reports import Audit, Comparison, Explanation, Fork, QuantizedLoss, Replay, Support
from kvboost.results import (
    DeltaKind,
    GenerationResult,
    Logprob,
    MissReason,
    ReplyDelta,
    Span,
    TokenKind,
    ToolCall,
)

if TYPE_CHECKING:
    from kvboost.api import AsyncStream, KVBoost, Stream
    from kvboost.integrations import patch, unpatch

    __version__: str

__all__ = [
    "AsyncStream",
    "Audit",
    "BudgetError",
    "ChunkStrategy",
    "ClosedError",
    "Comparison",
    "ContextLengthError",
    "DeltaKind",
    "Eviction",
    "Explanation",
    "Fork",
    "GenerationMode",
    "GenerationResult",
    "KVBoost",
    "KVBoostError",
    "Logprob",
    "MissReason",
    "ModelError",
    "OptionError",
    "PromptError",
    "QuantizedLoss",
    "RecomputeStrategy",
    "Replay",
    "ReplyDelta",
    "Span",
    "Speculation",
    "StorageError",
    "Stream",
    "Support",
    "TokenKind",
    "ToolCall",
    "UnsupportedError",
    "patch",
    "unpatch",
]


def _lazy_attribute(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("kvboost-engine")
    # Imported lazily: the engine needs torch, which would add seconds to `kvboost --help`.
    if name in ("AsyncStream", "KVBoost", "Stream"):
        from kvboost import api

        return getattr(api, name)
    if name in ("patch", "unpatch"):
        from kvboost import integrations

        return getattr(integrations, name)
    raise AttributeError(f"module 'kvboost' has no attribute {name!r}")


if not TYPE_CHECKING:  # or a type checker would accept any misspelled name
    __getattr__ = _lazy_attribute
