"""What `explain` and `audit` give back."""

from dataclasses import dataclass, field
from statistics import fmean

from kvboost.options import GenerationMode, RecomputeStrategy
from kvboost.results import Span


@dataclass(frozen=True)
class Fork:
    """Where a prompt parts from the cached text that is closest to it."""

    position: int  # of the first token that is not an exact hit
    before: str  # a little of the text that both have
    prompt_text: str  # from there on
    cached_text: str  # empty if the cached text ends there
    # If the two texts soon agree again, those are just the parts that differ. With them moved to
    # the end, this many more tokens would be exact hits, and this many fewer would be recomputed.
    exact_if_moved_to_end: int = 0
    rows_saved_if_moved_to_end: int = 0


@dataclass(frozen=True)
class Explanation:
    """The counts are those of `GenerationResult`."""

    prompt_tokens: int
    cached_tokens: int
    kv_reuse_ratio: float
    moved_tokens: int
    repaired_tokens: int
    exact: bool
    fork: Fork | None  # None if the prompt is wholly cached, or nothing cached begins like it
    # False if the pool had no free slots to run the question in. The counts hold, but most
    # repaired tokens are then shown as moved.
    repairs_located: bool
    spans: tuple[Span, ...] = field(repr=False)
    texts: tuple[str, ...] = field(repr=False)  # of each span
    declined_tokens: int = 0  # found, but read as new: too few to pay, or with no room to move


@dataclass(frozen=True)
class Comparison:
    """One prompt's greedy answer with reuse, beside that of a full read."""

    prompt: int  # its place in the list
    full_text: str
    reused_text: str
    same: bool
    divergence: float  # KL of the first token, in nats
    full_ttft_ms: float
    reused_ttft_ms: float
    kv_reuse_ratio: float
    exact: bool


@dataclass(frozen=True)
class Replay:
    """All the prompts in order, from an empty cache, under one setting."""

    mode: GenerationMode
    recompute_strategy: RecomputeStrategy | None
    recompute_ratio: float | None
    comparisons: tuple[Comparison, ...] = field(repr=False)
    passed: bool

    @property
    def speedup(self) -> float:
        """Of the total time to first tokens."""
        full = sum(each.full_ttft_ms for each in self.comparisons)
        return full / sum(each.reused_ttft_ms for each in self.comparisons)

    @property
    def approximate(self) -> int:
        """How many of the prompts used moved text."""
        return sum(not each.exact for each in self.comparisons)

    @property
    def changed(self) -> float:
        """The share of the judged answers that differ from a full read's."""
        return fmean(not each.same for each in self._judged())

    @property
    def divergence(self) -> float:
        return fmean(each.divergence for each in self._judged())

    def _judged(self) -> list[Comparison]:
        """The approximate ones, if there are any: exact ones would only hide their loss."""
        return [each for each in self.comparisons if not each.exact] or list(self.comparisons)

    def worst(self, count: int = 3) -> list[Comparison]:
        """Changed answers, the most divergent first."""
        changed = (each for each in self.comparisons if not each.same)
        return sorted(changed, key=lambda each: -each.divergence)[:count]


@dataclass(frozen=True)
class Audit:
    audited: Replay  # under the engine's own settings
    recommended: Replay
    replays: tuple[Replay, ...]  # all that were tried

    @property
    def passed(self) -> bool:
        return self.audited.passed


@dataclass(frozen=True)
class Support:
    """What an engine can do with its model."""

    family: str
    moved_text: bool
    reason: str  # for that
    exact_prefix: str  # where one may end: "any token" or "snapshots"
    shared_passes: bool  # or else sequences run one at a time
    kernels: str
    layers: int
    fused_layers: int
    streamed_layers: int
    context_length: int
    bytes_per_token: int  # of KV, without snapshots
