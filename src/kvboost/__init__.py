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
)
from kvboost.options import GenerationMode, RecomputeStrategy
from kvboost.results import GenerationResult, Span, TokenKind

if TYPE_CHECKING:
    from kvboost.engine import KVBoost, Stream

__all__ = [
    "BudgetError",
    "ClosedError",
    "ContextLengthError",
    "GenerationMode",
    "GenerationResult",
    "KVBoost",
    "KVBoostError",
    "ModelError",
    "OptionError",
    "PromptError",
    "RecomputeStrategy",
    "Span",
    "Stream",
    "TokenKind",
]


def __getattr__(name: str) -> object:
    # The engine imports torch, which takes seconds that `kvboost --help` should not.
    if name in ("KVBoost", "Stream"):
        from kvboost import engine

        return getattr(engine, name)
    raise AttributeError(f"module 'kvboost' has no attribute {name!r}")
