"""The result of a generation request."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length"]


class TokenKind(StrEnum):
    """Where the KV of a prompt token came from."""

    EXACT = "exact"  # computed before, after the same tokens
    MOVED = "moved"  # computed at another position or after other text: approximate
    REPAIRED = "repaired"  # found as moved text, then recomputed here
    NEW = "new"  # never seen, or not worth reusing


@dataclass(frozen=True)
class Span:
    """A run of prompt tokens of one kind, from `start` up to but excluding `end`."""

    kind: TokenKind
    start: int
    end: int


@dataclass(frozen=True)
class Logprob:
    """The log-probability of one token, and the top alternatives at its position.

    Values come from the model's raw distribution, before any penalty, filter or temperature.
    """

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob) of the most likely tokens


@dataclass(frozen=True)
class ToolCall:
    """A call of one of a chat's tools."""

    id: str  # send it back with the call and its result; it keeps the next turn an exact hit
    name: str
    arguments: dict[str, Any]
    arguments_json: str = field(repr=False)  # as the model spelled them, if it wrote JSON


class MissReason(StrEnum):
    """The main reason why a prompt, or the rest of it, was not an exact hit."""

    NEVER_SEEN = "never_seen"
    DIVERGED = "diverged"  # cached text begins alike and then differs, or stands elsewhere
    EVICTED = "evicted"
    EXPIRED = "expired"
    OTHER_SETTING = "other_setting"  # cached under another adapter or RoPE scaling, or not movable
    NOT_WORTH_MOVING = "not_worth_moving"  # cached at another position, but prefilled anyway
    TIER_DOWN = "tier_down"  # a tier that may have it could not be read
    CACHE_OFF = "cache_off"  # the request's mode or `prompt_logprobs` needs a full prefill


class DeltaKind(StrEnum):
    """Which part of a chat's reply a `ReplyDelta` adds to."""

    CONTENT = "content"
    REASONING = "reasoning"
    CALL_START = "call_start"  # `call` has the id and the name
    ARGUMENTS = "arguments"  # more JSON text of the call that has started
    CALL_END = "call_end"  # `call` is complete and valid
    CALL_FAILED = "call_failed"  # the call that had started is invalid; `text` is all of it


@dataclass(frozen=True)
class ReplyDelta:
    """A piece of a streamed reply."""

    kind: DeltaKind
    text: str = ""
    call: ToolCall | None = None


@dataclass(frozen=True)
class GenerationResult:
    """The output of one request, with its timings and its use of the KV cache."""

    output_text: str
    token_ids: list[int]  # output tokens only, including the one that ended generation
    generated_tokens: int
    finish_reason: FinishReason

    ttft_ms: float  # time to first token; like `total_ms`, measured from the call's entry
    total_ms: float
    tokens_per_sec: float  # decode speed after the first token; 0 if there was only one token

    prompt_tokens: int
    cached_tokens: int  # taken from the cache and not recomputed
    kv_reuse_ratio: float  # `cached_tokens` / `prompt_tokens`
    moved_tokens: int  # the approximate part of `cached_tokens`
    repaired_tokens: int  # found as moved text, then recomputed
    exact: bool  # no moved or quantized KV contributed

    spans: tuple[Span, ...] = field(repr=False)  # the whole prompt, in order
    first_token_logits: "Tensor" = field(repr=False, compare=False)  # [vocabulary], float32

    stop_string: str | None = None  # the stop string that ended the output, if any
    logprobs: tuple[Logprob, ...] = field(default=(), repr=False)
    prompt_logprobs: tuple[Logprob, ...] = field(default=(), repr=False)  # from the second token

    # The parts of a reply to a chat. For any other prompt, `content` is `output_text`.
    content: str = field(default="", repr=False)
    reasoning: str | None = field(default=None, repr=False)
    tool_calls: tuple[ToolCall, ...] = field(default=(), compare=False)  # their ids are random

    miss_reason: MissReason | None = field(default=None, compare=False)  # None for an exact hit

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, to append to the chat."""
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for x in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        message = {"role": "assistant", "content": self.content}
        return message | {key: value for key, value in optional.items() if value}
