"""The reports returned by `KVBoost.explain`, `KVBoost.audit` and `KVBoost.support`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from kvboost.options import GenerationMode, RecomputeStrategy
from kvboost.results import MissReason, Span


@dataclass(frozen=True)
class Fork:
    """The point where a prompt diverges from the closest cached text, ending its exact prefix."""

    position: int  # index of the first token that is not an exact hit
    before: str  # the end of the text that both have in common
    prompt_text: str  # the prompt's text from `position` on
    cached_text: str  # the cached text from `position` on; empty if it ends there
    # If the texts soon match again, the two fields above hold only the parts that differ. Moving
    # that part to the end of the prompt would gain this many exact hits and save this many rows.
    exact_if_moved_to_end: int = 0
    rows_saved_if_moved_to_end: int = 0


@dataclass(frozen=True)
class Explanation:
    """What a prompt would reuse from the cache, found by a dry run.

    The token counts mean the same as in `GenerationResult`.
    """

    prompt_tokens: int
    cached_tokens: int
    kv_reuse_ratio: float
    moved_tokens: int
    repaired_tokens: int
    exact: bool
    fork: Fork | None  # None if the prompt is fully cached, or nothing cached begins like it
    # False if the pool had no free slots for the scoring pass. Most repaired tokens are then shown
    # as moved, and the counts leave out the repair of look-alike records.
    repairs_located: bool
    spans: tuple[Span, ...] = field(repr=False)
    texts: tuple[str, ...] = field(repr=False)  # the text of each span
    declined_tokens: int = 0  # cached, but prefilled anyway: too little gain, or no room to move
    reason: MissReason | None = None  # None if the prompt is an exact hit


@dataclass(frozen=True)
class Comparison:
    """One prompt's greedy output with KV reuse, compared with that of a full prefill."""

    prompt: int  # index in the audited list of prompts
    full_text: str
    reused_text: str
    same: bool
    divergence: float  # KL divergence of the first token's distribution, in nats
    full_ttft_ms: float
    reused_ttft_ms: float
    kv_reuse_ratio: float
    exact: bool
    # Along the full prefill's reply, given its tokens:
    reply_divergence: float = 0.0  # the mean KL divergence, in nats
    same_top_token: float = 1.0  # the fraction of positions with the same most likely token


@dataclass(frozen=True)
class Replay:
    """One setting's results from running every audited prompt in order, from an empty cache."""

    mode: GenerationMode
    recompute_strategy: RecomputeStrategy | None
    recompute_ratio: float | None
    comparisons: tuple[Comparison, ...] = field(repr=False)
    passed: bool

    @property
    def speedup(self) -> float:
        """The total TTFT with full prefill, divided by the total TTFT with reuse."""
        full = sum(item.full_ttft_ms for item in self.comparisons)
        return full / sum(item.reused_ttft_ms for item in self.comparisons)

    @property
    def approximate(self) -> int:
        """The number of prompts that used moved text."""
        return sum(not item.exact for item in self.comparisons)

    @property
    def changed(self) -> float:
        """The fraction of outputs that differ from those of a full prefill.

        Only approximate prompts are counted, if there are any.
        """
        return fmean(not item.same for item in self.judged())

    @property
    def reply_divergence(self) -> float:
        """The mean KL divergence over whole replies, for the same prompts as `changed`."""
        return fmean(item.reply_divergence for item in self.judged())

    @property
    def same_top_token(self) -> float:
        """How often the most likely token is a full prefill's, for the same prompts."""
        return fmean(item.same_top_token for item in self.judged())

    @property
    def divergence(self) -> float:
        """The mean first-token KL divergence, over the same prompts as `changed`."""
        return fmean(item.divergence for item in self.judged())

    def judged(self) -> list[Comparison]:
        """Return the approximate comparisons, or all if there are none.

        Exact comparisons would dilute the averages and hide a loss of quality.
        """
        return [item for item in self.comparisons if not item.exact] or list(self.comparisons)

    def worst(self, count: int = 3) -> list[Comparison]:
        """Return up to `count` comparisons whose output changed, highest KL divergence first."""
        changed = (item for item in self.comparisons if not item.same)
        return sorted(changed, key=lambda item: -item.reply_divergence)[:count]


@dataclass(frozen=True)
class QuantizedLoss:
    """What a quantized copy of the model loses with no reuse. The fields are those of `Replay`."""

    reply_divergence: float
    same_top_token: float
    changed: float


@dataclass(frozen=True)
class Audit:
    """The result of `KVBoost.audit`: how reuse affects outputs, and which setting to use."""

    audited: Replay  # under the engine's own settings
    recommended: Replay
    replays: tuple[Replay, ...]  # every setting that was tried
    quantized: QuantizedLoss | None = None  # on the prompts by which `audited` is judged

    @property
    def passed(self) -> bool:
        """Whether the engine's own settings passed."""
        return self.audited.passed


@dataclass(frozen=True)
class Support:
    """The features that the engine supports for the loaded model."""

    family: str
    moved_text: bool  # whether cached KV can be reused at other positions
    reason: str  # why `moved_text` is true or false
    exact_prefix: str  # where a prefix hit may end: "any token" or "snapshots"
    shared_passes: bool  # whether sequences are batched in one forward pass, or run one at a time
    kernels: str
    layers: int
    fused_layers: int
    streamed_layers: int
    context_length: int
    bytes_per_token: int  # KV cache size of one token, excluding snapshots
    bytes_per_state: int = 0  # size of a running sequence's recurrent state, or of one snapshot
    # On a GPU, what runs each kind of operation, such as {"attention": "Triton"}.
    operations: Mapping[str, str] = field(default_factory=dict, hash=False)
