"""What a caller and the step loop share."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import Namespace
from kvboost.cache.retention import Retention
from kvboost.cache.store.tiered import PRIVATE
from kvboost.engine.outputs import Reply, TokenDelta
from kvboost.errors import KVBoostError
from kvboost.model import Adapter
from kvboost.options import GenerationMode, Options
from kvboost.results import GenerationResult, Span, TokenKind
from kvboost.rope import RopeScaling

HEADROOM = 64  # tokens of a reply for which room is set aside; a longer one may have to pause


@dataclass(eq=False)
class Request:
    prompt: Ints  # once it has paused, with the reply so far
    tenant: Namespace
    mode: GenerationMode
    reply: Reply | None  # None only reads the prompt into the cache
    offset: int = 0  # the position of the prompt's first token
    adapter: Adapter | None = None
    repair: Options | None = None  # in place of the engine's
    terms: Retention | None = None
    counted: bool = True  # in the cache's statistics, and by the idle work
    keeps: bool = True  # False reads the cache but adds nothing
    elastic: bool = False  # its reply may end where the pool does, instead of being refused
    dry: bool = False  # only to learn `spans`; it changes nothing
    background: bool = False  # cancelled as soon as any other request is there

    # Set by the caller.
    cancelled: bool = False
    notify: Callable[[], object] | None = None  # of each piece and of the end, in the loop's thread
    arrived: float = field(default_factory=time.perf_counter)

    # Set by the loop; `over` last of all.
    pieces: deque[TokenDelta] = field(default_factory=deque)
    scaling: RopeScaling = field(default_factory=RopeScaling)
    loaded: bool = False  # the tiers have given what they have
    quantized: bool = False  # its prefix is, or rests on KV that is
    spans: tuple[Span, ...] = ()
    unlocated_repairs: int = 0  # of a dry request; `spans` has them as moved
    chunks_stored: int = 0
    error: BaseException | None = None
    overtaken: int = 0  # by so many later requests, while the pool had no room for it
    over: bool = False

    def __post_init__(self) -> None:
        self.asked = self.prompt
        # A reply's last token is never read.
        self.most_slots = self.reusable + (self.reply.limit if self.reply else 0)

    @property
    def rope_length(self) -> int:
        return self.reach_at(len(self.prompt))

    def reach_at(self, length: int) -> int:
        return self.scaling.rope_length(self.offset + len(self.asked), self.offset + length)

    @property
    def namespace(self) -> Namespace:
        """Its tenant's, narrowed by all else of a request that shapes KV."""
        own = adapter_prefix(self.adapter) + (
            b"reach:%d:" % self.rope_length if self.rope_length else b""
        )
        return self.tenant + own if self.tenant.startswith(PRIVATE) else own + self.tenant

    @property
    def awaits_token(self) -> bool:
        return bool(self.reply and self.reply.awaits_token)

    @property
    def scores_prompt(self) -> bool:
        return bool(self.reply and self.reply.scores_prompt)

    @property
    def reads_cache(self) -> bool:
        return self.uses_cache and not self.scores_prompt

    @property
    def uses_cache(self) -> bool:
        return self.mode is not GenerationMode.BASELINE

    @property
    def stores(self) -> bool:
        return self.uses_cache and self.keeps and not self.dry

    @property
    def is_exact(self) -> bool:
        return not self.quantized and self.count(TokenKind.MOVED) == self.unlocated_repairs

    @property
    def is_complete(self) -> bool:
        return bool(self.reply.finish_reason if self.reply else self.spans)

    @property
    def reusable(self) -> int:
        """How much of the prompt may come from the cache: a reply needs its last row's logits."""
        return len(self.prompt) - (self.reply is not None)

    @property
    def least_slots(self) -> int:
        """Without which it is refused."""
        return len(self.prompt) if self.elastic else self.most_slots

    @property
    def claimed_slots(self) -> int:
        return min(self.most_slots, len(self.prompt) + HEADROOM)

    def pause(self) -> None:
        """It will go on by reading its text so far, which may not make it any less exact."""
        self.catch_up()
        if self.is_exact and self.uses_cache:
            self.mode = GenerationMode.PREFIX_CACHE
        self.loaded, self.elastic = False, True

    def catch_up(self) -> None:
        if self.reply and len(self.prompt) < len(self.asked) + len(self.reply.tokens):
            self.prompt = np.append(self.asked, self.reply.tokens).astype(np.int32)

    def give(self, piece: TokenDelta) -> None:
        self.pieces.append(piece)
        if self.notify:
            self.notify()

    def end(self, error: BaseException | None) -> None:
        self.error = self.error or error
        self.over = True
        if self.notify:
            self.notify()

    def count(self, kind: TokenKind) -> int:
        return sum(span.end - span.start for span in self.spans if span.kind is kind)

    def result(self, entered: float) -> GenerationResult:
        """`entered` is the `perf_counter` at the call's entry."""
        reply = self.reply
        if not reply or not reply.finish_reason or reply.first_logits is None:
            raise KVBoostError("there is no result, as the reply was not read to its end")
        first, last = reply.times[0], reply.times[-1]
        moved = self.count(TokenKind.MOVED)
        cached = self.count(TokenKind.EXACT) + moved
        return GenerationResult(
            output_text=reply.text.text,
            token_ids=reply.tokens,
            generated_tokens=len(reply.tokens),
            finish_reason=reply.finish_reason,
            ttft_ms=(first - entered) * 1000,
            total_ms=(last - entered) * 1000,
            tokens_per_sec=(len(reply.tokens) - 1) / (last - first) if last > first else 0.0,
            prompt_tokens=len(self.asked),
            cached_tokens=cached,
            kv_reuse_ratio=cached / len(self.asked),
            moved_tokens=moved,
            repaired_tokens=self.count(TokenKind.REPAIRED),
            exact=self.is_exact,
            spans=self.spans,
            first_token_logits=reply.first_logits,
            stop_string=reply.text.stopped,
            logprobs=tuple(reply.logprobs),
            prompt_logprobs=tuple(reply.prompt_logprobs),
        )


def adapter_prefix(adapter: Adapter | None) -> bytes:
    """With which the namespaces of its KV begin."""
    return b"adapter:" + adapter.identity if adapter else b""
