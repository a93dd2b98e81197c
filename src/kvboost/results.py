"""What a request gives back."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length"]


class TokenKind(StrEnum):
    EXACT = "exact"  # computed before, after the same tokens
    MOVED = "moved"  # computed at another position or after other text: approximate
    REPAIRED = "repaired"  # found as moved text, then recomputed here
    NEW = "new"  # never seen, or not worth reusing


@dataclass(frozen=True)
class Span:
    """The prompt's tokens from `start` up to `end`, all of one kind."""

    kind: TokenKind
    start: int
    end: int


@dataclass(frozen=True)
class Logprob:
    """Under the model's own distribution, before any penalty, filter or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens there, with theirs


@dataclass(frozen=True)
class GenerationResult:
    output_text: str
    token_ids: list[int]  # the reply alone, with the token that ended it
    generated_tokens: int
    finish_reason: FinishReason

    ttft_ms: float  # from the call's entry, as is `total_ms`
    total_ms: float
    tokens_per_sec: float  # after the first token; 0 if there was only one

    prompt_tokens: int
    cached_tokens: int  # taken from the cache and not recomputed
    kv_reuse_ratio: float  # `cached_tokens` over `prompt_tokens`
    moved_tokens: int  # the approximate part of `cached_tokens`
    repaired_tokens: int  # found, but recomputed
    exact: bool  # no moved or quantized KV contributed

    spans: tuple[Span, ...] = field(repr=False)  # the whole prompt, in order
    first_token_logits: "Tensor" = field(repr=False, compare=False)  # [vocabulary], float32

    stop_string: str | None = None  # the one that ended the reply
    logprobs: tuple[Logprob, ...] = field(default=(), repr=False)
    prompt_logprobs: tuple[Logprob, ...] = field(default=(), repr=False)  # from the second token
