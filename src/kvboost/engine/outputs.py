"""What a request has produced so far. The scheduler writes it, and the caller reads it."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvboost.engine.request import Request
from kvboost.errors import KVBoostError
from kvboost.results import (
    DeltaKind,
    FinishReason,
    GenerationResult,
    Logprob,
    MissReason,
    ReplyDelta,
    Span,
    TokenKind,
)
from kvboost.sampling.detokenizer import Detokenizer
from kvboost.sampling.reply_reader import ReplyReader
from kvboost.step import SampledToken

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class TokenDelta:
    """One output token, and the text that became final with it, which may be none."""

    token: int
    text: str
    logprob: Logprob | None
    is_last: bool
    parts: tuple[ReplyDelta, ...]  # the same text, as content, reasoning and tool calls


class OutputState:
    """One request's tokens, text and use of the cache. It also checks the stop conditions."""

    def __init__(self, request: Request, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._request = request
        self._text = Detokenizer(tokenizer, request.prompt[-8:].tolist(), request.generation.stop)
        self._reply = request.reply and ReplyReader(request.reply, request.validators, self._text)
        self.on_change: Callable[[], object] = lambda: None  # runs in the thread of the step

        self.spans: tuple[Span, ...] = ()  # set when the prompt has been prefilled
        self.calibrated_from: int | None = None  # set with them, if there is approximate KV
        self.miss_reason: MissReason | None = None  # set at admission
        self.used_quantized_kv = False
        self.num_repairs_not_chosen = 0  # by a dry run that could not score; moved in `spans`
        self.chunks_stored = 0

        self.token_ids: list[int] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.first_logits: Tensor | None = None
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self._first_token_time = self._last_token_time = 0.0

        self.deltas: deque[TokenDelta] = deque()  # not yet taken by the caller
        self.unsampled_logits: deque[Tensor] = deque()  # the same, if nothing is sampled here

    @property
    def is_prefilled(self) -> bool:
        return bool(self.spans)

    @property
    def is_exact(self) -> bool:
        moved = self.count(TokenKind.MOVED) - self.num_repairs_not_chosen
        return not moved and not self.used_quantized_kv

    def count(self, kind: TokenKind) -> int:
        """Count the prompt's tokens of one kind."""
        return sum(span.end - span.start for span in self.spans if span.kind is kind)

    def add_token(self, sampled: SampledToken, out_of_room: bool) -> None:
        """Append a token, check the stop conditions, and publish its delta."""
        self.token_ids.append(token := sampled.token)
        if sampled.logprob:
            self.logprobs.append(sampled.logprob)
        is_end_token = token in self._request.end_tokens
        text = "" if is_end_token else self._text.add(token)
        stops = is_end_token or sampled.completes_grammar
        at_limit = out_of_room or len(self.token_ids) == self._request.max_tokens
        if stops or self._text.stopped or at_limit:
            text += self._text.finish()  # which may complete a stop string
            self.finish_reason = "stop" if stops or self._text.stopped else "length"
        self._last_token_time = time.perf_counter()
        self._first_token_time = self._first_token_time or self._last_token_time
        is_last = bool(self.finish_reason)
        if self._reply:
            parts = self._reply.add(None if is_end_token else token, text, is_last)
        else:
            parts = [ReplyDelta(DeltaKind.CONTENT, text)] if text else []
        self.deltas.append(TokenDelta(token, text, sampled.logprob, is_last, tuple(parts)))
        self.on_change()

    def fail(self, error: BaseException) -> None:
        """Record an error for the caller to raise. The first one counts."""
        self.error = self.error or error
        self.on_change()

    def result(self, entered: float) -> GenerationResult:
        """Build the final result. `entered` is the `perf_counter` when the caller's call began."""
        if not self.finish_reason or self.first_logits is None:
            raise KVBoostError("there is no result, as the output was not read to its end")
        first, last, generated = self._first_token_time, self._last_token_time, len(self.token_ids)
        prompt_tokens, moved = len(self._request.prompt), self.count(TokenKind.MOVED)
        cached = self.count(TokenKind.EXACT) + moved
        reply = self._reply.parser if self._reply else None
        return GenerationResult(
            output_text=self._text.text,
            token_ids=self.token_ids,
            generated_tokens=generated,
            finish_reason=self.finish_reason,
            ttft_ms=(first - entered) * 1000,
            total_ms=(last - entered) * 1000,
            tokens_per_sec=(generated - 1) / (last - first) if last > first else 0.0,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached,
            kv_reuse_ratio=cached / prompt_tokens,
            moved_tokens=moved,
            repaired_tokens=self.count(TokenKind.REPAIRED),
            exact=self.is_exact,
            spans=self.spans,
            first_token_logits=self.first_logits,
            stop_string=self._text.stopped,
            logprobs=tuple(self.logprobs),
            prompt_logprobs=tuple(self.prompt_logprobs),
            content=reply.content if reply else self._text.text,
            reasoning=reply.reasoning if reply else None,
            tool_calls=tuple(reply.calls) if reply else (),
            miss_reason=self.miss_reason,
        )
