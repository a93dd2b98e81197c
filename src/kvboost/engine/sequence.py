"""A request's progress through the engine: its status, its tokens and the rows that it needs."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from kvboost.arrays import Ints, common_prefix
from kvboost.cache.index import ComputedKV, Lineage, Lookup, Prefix
from kvboost.cache.manager import SlotTable
from kvboost.engine.outputs import OutputState
from kvboost.engine.policy import SnapshotPlan
from kvboost.engine.request import Request, Task
from kvboost.options import GenerationMode
from kvboost.results import Span
from kvboost.reuse import MAX_QUESTION_ROWS, Repair, Stage, prompt_spans
from kvboost.rope import RopeScaling
from kvboost.step import (
    Rows,
    RowsOutput,
    RunnerState,
    SamplingTask,
    ScheduledSequence,
    Segment,
    Snapshot,
    StateRows,
)

if TYPE_CHECKING:
    from kvboost.sampling.sampler import Sampler

MAX_LOGIT_ROWS = 128  # in a step, since each has logits for the whole vocabulary


class Status(Enum):
    WAITING = auto()
    PREFILLING = auto()  # which includes the repair of moved text
    DECODING = auto()
    PREEMPTED = auto()  # waiting again, to prefill its prompt and its output so far
    FINISHED = auto()


@dataclass(eq=False)
class RunningState:
    """What a sequence has from its admission until it finishes or is preempted."""

    table: SlotTable = field(default_factory=SlotTable)
    prefix: Prefix = field(default_factory=Prefix)
    repair: Repair | None = None
    lineage: Lineage | None = None  # under which its approximate KV is cached
    snapshots: SnapshotPlan | None = None  # of a recurrent model, if the sequence is cached
    # The rest is for the Hugging Face fallback, which can take a snapshot only between steps.
    stops_at_snapshots: bool = False
    snapshot: Snapshot | None = None  # at the end of the prefix
    runner_state: RunnerState | None = None


class Sequence:
    """One request in the engine.

    Only the scheduler and its parts change it, under the step lock. Callers read `output` and
    `is_done`.
    """

    def __init__(self, request: Request, output: OutputState, rope_scaling: RopeScaling) -> None:
        self.request, self.output, self._rope_scaling = request, output, rope_scaling
        self.status = Status.WAITING
        self.tokens = request.prompt  # followed by the output so far
        if request.forced_tokens:
            self.extend([*request.forced_tokens])
        self.num_computed = 0  # leading tokens that have no row left to compute
        self.run_state = RunningState()
        self.sampler: Sampler | None = None
        self.awaits_token = False  # from a caller that samples externally
        self.times_overtaken = 0  # by later requests, while the pool had no room for this one
        self.last_step = 0  # in which it had rows
        self.ran_out_of_memory = False  # and runs alone until it is prefilled again
        self.turn = 0  # in its conversation, from 1, once it is admitted
        self.expected_turns = 0  # how many more the conversation will likely have
        self.idle_seconds = 0.0  # for which the engine had nothing to do before it arrived
        self._prepare_prefill(allows_moved=request.mode is GenerationMode.CHUNK_KV_REUSE)

    @property
    def is_done(self) -> bool:
        """Whether no more output will come. A closed engine sets the error, but no status."""
        return self.status is Status.FINISHED or self.output.error is not None

    @property
    def is_waiting(self) -> bool:
        return self.status in (Status.WAITING, Status.PREEMPTED)

    @property
    def is_running(self) -> bool:
        return self.status in (Status.PREFILLING, Status.DECODING)

    @property
    def slots(self) -> Ints:
        return self.run_state.table.slots

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.generation.prompt_logprobs is not None and not self.output.token_ids

    @property
    def reads_cache(self) -> bool:
        """Whether cached KV may be used. Prompt logprobs need every row to be computed."""
        return self.request.uses_cache and not self.needs_prompt_logprobs

    @property
    def slots_to_admit(self) -> int:
        """The fewest KV slots with which this sequence can be admitted."""
        return len(self.tokens) if self.status is Status.PREEMPTED else self.request.slots_to_admit

    @property
    def active_repair(self) -> Repair | None:
        repair = self.run_state.repair
        return repair if repair and repair.stage is not Stage.DONE else None

    @property
    def num_ready_rows(self) -> int:
        """How many rows this sequence could run in the next forward pass."""
        repair = self.active_repair
        if self.request.task is Task.EXTERNALLY_COMPUTED and not (repair and repair.scoring_pass):
            # The rows after the last moved token are left to the caller.
            return int(repair.ready_rows.searchsorted(repair.plan.targets[-1] + 1)) if repair else 0
        if repair:
            return len(repair.ready_rows)
        end, snapshots = len(self.tokens), self.run_state.snapshots
        if snapshots and self.run_state.stops_at_snapshots:
            end = min(end, snapshots.next_length(self.num_computed))
        count = end - self.num_computed
        if self.request.forced_tokens:
            return min(count, max(0, len(self.request.prompt) - self.num_computed) + MAX_LOGIT_ROWS)
        return min(count, MAX_LOGIT_ROWS) if self.needs_prompt_logprobs else count

    @property
    def awaits_kv(self) -> bool:
        """Whether all the rows that are left are for the caller to compute."""
        is_external, repair = self.request.task is Task.EXTERNALLY_COMPUTED, self.active_repair
        needs_edit = repair and repair.stage is not Stage.RECOMPUTE
        return (
            is_external
            and self.status is Status.PREFILLING
            and not (needs_edit or self.num_ready_rows)
        )

    @property
    def num_rows_left(self) -> int:
        """How many rows are known to come before the next token, perhaps over several passes."""
        return self.num_ready_rows if self.active_repair else len(self.tokens) - self.num_computed

    @property
    def calibrated_from(self) -> int | None:
        """The position from which rows get the calibration, or None if the KV is exact."""
        prefix, repair = self.run_state.prefix, self.run_state.repair
        if repair and len(repair.repaired) < len(repair.plan.targets):
            return int(repair.plan.question[0])
        if prefix.num_exact < len(prefix):
            return max(len(prefix), len(self.lookup.tokens) - MAX_QUESTION_ROWS)
        return None

    @property
    def exact_length(self) -> int:
        """How many leading tokens have, or will get, exact KV that may be cached."""
        prefix, repair = self.run_state.prefix, self.run_state.repair
        if prefix.num_exact < len(prefix):
            return min(self._cacheable_length, prefix.num_exact)
        return int(min([self._cacheable_length, *(repair.unrepaired[:1] if repair else ())]))

    @property
    def _cacheable_length(self) -> int:
        return max(0, self._rope_scaling.cacheable_length(self.rope_length) - self.request.offset)

    def continues(self, earlier: "Sequence") -> bool:
        """Return whether this prompt is a later turn of the same conversation."""
        ours, theirs = self.request.prompt, earlier.request.prompt
        is_longer = len(ours) > len(theirs) == common_prefix(ours, theirs)
        return is_longer and self.lookup.namespace == earlier.lookup.namespace

    def next_positions(self, count: int) -> Ints:
        """Return the positions of the next `count` rows, which may include draft tokens."""
        if repair := self.active_repair:
            return repair.ready_rows[:count]
        return np.arange(self.num_computed, self.num_computed + count)

    def rope_length_at(self, length: int) -> int:
        """Return the RoPE scaling length that the prompt needs once there are `length` tokens."""
        request = self.request
        prompt_length = request.original_prompt_length or len(request.prompt)
        return self._rope_scaling.rope_length(
            request.offset + prompt_length, request.offset + length
        )

    def spans(self) -> tuple[Span, ...]:
        return prompt_spans(len(self.lookup.tokens), self.run_state.prefix, self.run_state.repair)

    def new_positions(self) -> Ints:
        """Return the positions of the prompt that were not found in the cache."""
        repair = self.run_state.repair
        positions = np.arange(len(self.run_state.prefix), len(self.lookup.tokens))
        return np.setdiff1d(positions, repair.plan.found, True) if repair else positions

    def computed_kv(self) -> ComputedKV:
        """Return the KV that is final, for the cache. A repair in progress gives its exact part."""
        request, run_state = self.request, self.run_state
        prefix, repair = run_state.prefix, run_state.repair
        end = min(self.num_computed, self._cacheable_length)
        num_exact = min(end, self.exact_length)
        if self.status is Status.PREFILLING:  # approximate KV is cached only for a whole prompt
            end = num_exact
        copied = np.zeros(len(self.tokens), np.bool_)
        copied[: len(prefix)] = prefix.copied
        if repair:
            copied[repair.plan.found] = True
        copied[:num_exact] = False
        tokens, slots, namespace = self.tokens[:end], self.slots[:end], self.lookup.namespace
        return ComputedKV(
            namespace, tokens, slots, num_exact, copied[:end], run_state.lineage, request.offset
        )

    def schedule(
        self, count: int, draft_tokens: tuple[int, ...] = (), state: StateRows | None = None
    ) -> ScheduledSequence:
        """Describe a forward pass over the next `count` ready rows, and then the draft tokens."""
        repair, request = self.active_repair, self.request
        if repair and repair.scoring_pass:
            parts = repair.scoring_pass.segments(self.slots, repair.ready_rows[:count])
            rows = (self._rows(self.tokens, *part) for part in parts)
            return ScheduledSequence(request.id, count, tuple(rows))

        tokens, positions = self.tokens, self.next_positions(count + len(draft_tokens))
        if draft_tokens:
            tokens = np.concatenate([tokens, draft_tokens], dtype=np.int32)
        needs_token = positions[-1] == len(tokens) - 1 and request.task is not Task.PREFILL_ONLY
        logit_rows = count if self.needs_prompt_logprobs else needs_token * (1 + len(draft_tokens))
        task = (
            self._sampling_task(positions, draft_tokens, bool(needs_token)) if logit_rows else None
        )
        if request.task is Task.TEACHER_FORCED:
            logit_rows, task = np.count_nonzero(positions >= len(request.prompt) - 1), None
        segment = Segment(self.slots, positions, state=state)
        computed = self._rows(tokens, positions, segment, logit_rows=int(logit_rows))
        if (start := self.calibrated_from) is not None:
            computed = replace(computed, calibrated_rows=int(np.count_nonzero(positions >= start)))
        return ScheduledSequence(request.id, count, (computed,), task)

    def start(self, run_state: RunningState) -> None:
        self.status, self.run_state = Status.PREFILLING, run_state
        self.num_computed = len(run_state.prefix)
        if not run_state.repair:  # a repair makes new approximate KV, which starts its own lineage
            run_state.lineage = run_state.prefix.lineage

    def advance(self, count: int, output: RowsOutput) -> None:
        """Record that `count` rows have been computed."""
        self.run_state.runner_state, self.run_state.snapshot = output.state, None
        if self.request.task is Task.TEACHER_FORCED and output.logits is not None:
            self.output.unsampled_logits.append(output.logits)
        if repair := self.active_repair:
            repair.finish_rows(count, output.scores)
            self.num_computed = repair.computed_length
        else:
            self.num_computed += count

    def start_decoding(self) -> None:
        """Record that the prefill is complete."""
        self.status, run_state, self.ran_out_of_memory = Status.DECODING, self.run_state, False
        if not run_state.lineage and (kv := self.computed_kv()).num_exact < len(kv.tokens):
            run_state.lineage = Lineage.of(kv.namespace, self.tokens, kv.num_exact)

    def append_supplied(self, token: int) -> None:
        """Add the output token that an external sampler chose."""
        self.output.token_ids.append(token)
        self.extend([token])
        self.awaits_token = False

    def extend(self, tokens: Ints | list[int]) -> None:
        """Add output tokens, whose KV is not computed yet."""
        self.tokens = np.concatenate([self.tokens, tokens], dtype=np.int32)
        if self.status is Status.PREEMPTED:
            self._prepare_prefill(self.lookup.allows_moved)

    def preempt(self) -> None:
        """Go back to waiting. An exact sequence will resume from exact KV only, and stay exact."""
        self.status, self.run_state, self.num_computed = Status.PREEMPTED, RunningState(), 0
        if self.needs_prompt_logprobs:
            self.output.prompt_logprobs.clear()
        if self.request.task is Task.TEACHER_FORCED:
            self.output.unsampled_logits.clear()
        self._prepare_prefill(self.lookup.allows_moved and not self.output.is_exact)

    def finish(self, error: BaseException | None) -> None:
        if error:
            self.output.fail(error)
        self.status, self.run_state, self.sampler = Status.FINISHED, RunningState(), None
        self.output.on_change()

    def _prepare_prefill(self, allows_moved: bool) -> None:
        request = self.request
        self.rope_length = self.rope_length_at(len(self.tokens))
        length = len(self.tokens) - len(request.forced_tokens)
        # The next token comes from the last row's logits, so that row is always computed.
        max_prefix = length if request.task is Task.PREFILL_ONLY else length - 1
        namespace = request.namespace(self.rope_length)
        self.lookup = Lookup(
            namespace,
            self.tokens[:length],
            max_prefix,
            allows_moved,
            request.offset,
            not request.pins,
            request.shared_namespace(self.rope_length),
        )

    def _rows(
        self,
        tokens: Ints,
        positions: Ints,
        segment: Segment,
        early_exit: bool = False,
        logit_rows: int = 0,
    ) -> Rows:
        return Rows(
            tokens=tokens[positions],
            positions=positions + self.request.offset,
            segment=segment,
            logit_rows=logit_rows,
            early_exit=early_exit,
            adapter=self.request.adapter,
            rope_length=self.rope_length,
            state=self.run_state.runner_state,
            snapshot=self.run_state.snapshot,
        )

    def _sampling_task(
        self, positions: Ints, draft_tokens: tuple[int, ...], needs_token: bool
    ) -> SamplingTask:
        request, targets = self.request, None
        if self.needs_prompt_logprobs:
            targets = self.tokens[positions[0] + 1 : positions[-1] + 2]
        is_external = request.task is Task.EXTERNALLY_SAMPLED
        return SamplingTask(
            generation=request.generation,
            grammar=request.grammar,
            sampler=self.sampler,
            history=self.tokens,
            draft_tokens=draft_tokens,
            prompt_targets=targets,
            samples=needs_token and not is_external,
            returns_logits=needs_token and (is_external or not self.output.token_ids),
        )
