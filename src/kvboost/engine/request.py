"""What a caller and the step loop share."""

from collections import deque
from dataclasses import dataclass, field

from kvboost.arrays import Ints
from kvboost.decode import Piece, Reply
from kvboost.engine.terms import Terms
from kvboost.errors import KVBoostError
from kvboost.index import Namespace
from kvboost.options import GenerationMode, Options
from kvboost.results import GenerationResult, Span, TokenKind


@dataclass(eq=False)
class Request:
    prompt: Ints
    namespace: Namespace
    mode: GenerationMode
    reply: Reply | None  # None only reads the prompt into the cache
    offset: int = 0  # the position of the prompt's first token
    repair: Options | None = None  # in place of the engine's
    terms: Terms | None = None
    counted: bool = True  # in the cache's statistics, and by the idle work
    keeps: bool = True  # False reads the cache but adds nothing
    dry: bool = False  # only to learn `spans`; it changes nothing
    background: bool = False  # cancelled as soon as any other request is there

    # Set by the caller.
    cancelled: bool = False

    # Set by the loop; `over` last of all.
    pieces: deque[Piece] = field(default_factory=deque)
    loaded: bool = False  # the tiers have given what they have
    quantized: bool = False  # its prefix is, or rests on KV that is
    spans: tuple[Span, ...] = ()
    unlocated_repairs: int = 0  # of a dry request; `spans` has them as moved
    chunks_stored: int = 0
    error: BaseException | None = None
    over: bool = False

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
    def most_slots(self) -> int:
        """A reply's last token is never read."""
        return self.reusable + (self.reply.limit if self.reply else 0)

    def end(self, error: BaseException | None) -> None:
        self.error = error
        self.over = True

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
            prompt_tokens=len(self.prompt),
            cached_tokens=cached,
            kv_reuse_ratio=cached / len(self.prompt),
            moved_tokens=moved,
            repaired_tokens=self.count(TokenKind.REPAIRED),
            exact=self.is_exact,
            spans=self.spans,
            first_token_logits=reply.first_logits,
        )
