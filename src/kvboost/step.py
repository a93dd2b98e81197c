"""The plain values that pass between the scheduler, the runner and the sampler in one step.

A row is one token position of one sequence in a forward pass. Prefill, decoding, repair and the
verification of draft tokens differ only in which rows they ask for.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.options import Generation
from kvboost.results import Logprob

if TYPE_CHECKING:
    from torch import Tensor

    from kvboost.model import Adapter
    from kvboost.sampling.grammar import Grammar
    from kvboost.sampling.sampler import Sampler


@dataclass(frozen=True)
class StepPlan:
    """What one step runs: a forward pass over `batch`, or else one edit of KV in the pool.

    The plan is empty when every request is waiting for something.
    """

    batch: tuple["ScheduledSequence", ...] = ()
    kv_edit: "KVEdit | None" = None

    @property
    def is_empty(self) -> bool:
        return not self.batch and not self.kv_edit


@dataclass(frozen=True)
class ScheduledSequence:
    """One sequence's share of a forward pass."""

    request_id: int
    num_rows: int  # without draft tokens
    row_groups: tuple["Rows", ...]  # two entries if only some of the rows exit early
    sampling: "SamplingTask | None" = None


@dataclass(frozen=True)
class Rows:
    """Rows of one sequence for the model to compute."""

    tokens: Ints
    positions: Ints
    segment: "Segment"
    logit_rows: int  # how many of the last rows need logits
    early_exit: bool = False  # stop at the second layer's KV, and report how much it changed
    adapter: "Adapter | None" = None
    rope_length: int = 0  # the length that RoPE is scaled for, or 0 if it is unscaled
    calibrated_rows: int = 0  # how many of the last rows get the calibration, if there is one
    # Only for the Hugging Face fallback:
    state: "RunnerState | None" = None  # from this sequence's previous `RowsOutput`
    snapshot: "Snapshot | None" = None  # the recurrent state to start from, if `state` is None


@dataclass(frozen=True)
class StateRows:
    """Where one sequence's rows read and write recurrent state, as state slots of the pool."""

    source: int  # the state before the first row, or -1 at the start of a text
    targets: Ints  # for each row, the slot that gets the state after it, or -1


@dataclass(frozen=True)
class Segment:
    """Where one sequence's rows write and read KV.

    `table` is the sequence's slot table. Row `i` writes its KV to the slot `table[index[i]]`, and
    attends to the table up to and including that entry.
    """

    table: Ints
    index: Ints
    scored_queries: int = 0  # how many of the last rows report their attention scores
    state: StateRows | None = None  # for a model with recurrent layers

    def __post_init__(self) -> None:
        index = self.index
        if not len(index) or index[0] < 0 or index[-1] >= len(self.table):
            raise ValueError(f"rows {index} do not lie in a table of {len(self.table)} slots")
        if (index[1:] <= index[:-1]).any():
            raise ValueError(f"rows {index} do not ascend")
        if not 0 <= self.scored_queries <= len(index):
            raise ValueError(f"cannot score {self.scored_queries} of {len(index)} rows")
        if self.state and len(self.state.targets) != len(index):
            raise ValueError(f"{len(index)} rows cannot have the states {self.state.targets}")

    @property
    def visible(self) -> Ints:
        """The part of the table that the rows attend to."""
        return self.table[: self.index[-1] + 1]


@dataclass(frozen=True)
class SamplingTask:
    """What the sampler does with one sequence's logits."""

    generation: Generation
    grammar: "Grammar | None"
    sampler: "Sampler | None"  # from this sequence's previous `SamplerOutput`
    history: Ints  # the prompt and the output so far
    draft_tokens: tuple[int, ...] = ()
    prompt_targets: Ints | None = None  # for prompt logprobs: the prompt token after each row
    samples: bool = True  # False in the middle of a prompt, or if the caller samples
    returns_logits: bool = False


@dataclass(frozen=True)
class MoveKV:
    """Copies KV to other slots, rotating each key from its old position to its new one."""

    sources: Ints
    targets: Ints
    old_positions: Ints
    new_positions: Ints


class SlotGroups(NamedTuple):
    """Slots, with the position of each one's token and the group that it belongs to."""

    slots: Ints
    positions: Ints
    groups: Ints


@dataclass(frozen=True)
class SumKV:
    """Sums the KV of each group, as the baseline for a later `CorrectDrift`."""

    samples: SlotGroups
    num_groups: int


@dataclass(frozen=True)
class CorrectDrift:
    """Adds to each receiver the weighted change of its group's samples since `baseline`."""

    samples: SlotGroups
    baseline: Any  # the `StepOutput.kv_sums` of the same samples
    weights: NDArray[np.float32]  # [groups]
    receivers: SlotGroups


@dataclass(frozen=True)
class KVEdit:
    """An operation on one sequence's moved KV, which needs no forward pass."""

    request_id: int
    operation: MoveKV | SumKV | CorrectDrift
    rope_length: int


@dataclass(frozen=True)
class StepOutput:
    """What the runner returns for a `StepPlan`."""

    batch: tuple["RowsOutput", ...] = ()  # for the last `Rows` of each scheduled sequence
    seconds: float = 0  # of the forward pass and of sampling; the core fills it in
    kv_sums: "list[Tensor] | None" = None  # the result of a `SumKV`, for each group of layers


@dataclass(frozen=True)
class RowsOutput:
    """What the model computed for one `Rows`, besides the KV that it wrote."""

    # [logit rows, vocab], on the CPU. Those for a CUDA device's sampler stay on the device, and are
    # valid only during their step.
    logits: "Tensor | None"
    # For scored queries, their squared attention summed over layers: [rows, kv heads, table]. A GPU
    # sums the rows and the heads too.
    # For rows that exit early, the squared change in their values at that layer: [rows].
    scores: "Tensor | None" = None  # on the CPU
    state: "RunnerState | None" = None


@dataclass(frozen=True)
class DeviceCosts:
    """What a forward pass takes on a GPU, as measured at load."""

    pass_seconds: float  # however few rows it has
    row_seconds: float
    step_tokens: int  # a token budget that is large enough to hide the cost of launching

    @property
    def pass_cost_in_rows(self) -> int:
        """The rows that cost as much as one more pass."""
        return round(self.pass_seconds / self.row_seconds)

    def describe(self) -> str:
        times = f"{1e3 * self.pass_seconds:.2f} ms, and {1e6 * self.row_seconds:.1f} µs a row"
        return f"{times}, so max_step_tokens defaults to {self.step_tokens}"


@dataclass(frozen=True)
class SampledToken:
    token: int
    logprob: Logprob | None = None
    completes_grammar: bool = False


@dataclass(frozen=True)
class SamplerOutput:
    """What the sampler returns for one scheduled sequence."""

    tokens: tuple[SampledToken, ...] = ()  # the accepted draft tokens, and one more
    prompt_logprobs: tuple[Logprob, ...] = ()
    logits: "Tensor | None" = None  # [vocab], if the task asked for them
    sampler: "Sampler | None" = None
    error: BaseException | None = None  # raised after `tokens` were sampled


@dataclass(frozen=True)
class Snapshot:
    """A copy of what the Hugging Face fallback keeps besides KV, after some token."""

    structure: Any  # how the runner turns `data` back into its state
    data: "Tensor"  # [bytes], uint8


class RunnerState(Protocol):
    """What the Hugging Face fallback keeps for a sequence between steps, outside the pool."""

    length: int  # how many tokens it has seen

    def snapshot(self) -> Snapshot: ...
