"""The scheduler, which makes every decision: what is admitted, preempted, run and finished.

`schedule` returns a `StepPlan`, and `update` or `fail` takes its outcome. The scheduler holds no
tensors and never calls the target model, though asking for draft tokens may step a draft model.
It gets slots from the `KVCacheManager` and gives them back.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kvboost.arrays import Ints
from kvboost.cache.index import Prefix
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.storage import QuantState
from kvboost.engine import fairness, policy
from kvboost.engine.healing import Healer, HealPace
from kvboost.engine.misses import MissExplainer
from kvboost.engine.moving import MovePolicy
from kvboost.engine.prefetch import FetchStatus, Prefetcher
from kvboost.engine.request import Request, Task
from kvboost.engine.room import Room
from kvboost.engine.sequence import RunningState, Sequence, Status
from kvboost.engine.snapshots import SnapshotScheduler
from kvboost.engine.speculation.speculator import Draft, Speculator
from kvboost.engine.stats import RequestStats
from kvboost.errors import BudgetError
from kvboost.options import Options
from kvboost.reuse import Repair, Selection, Stage, find_prefix
from kvboost.step import KVEdit, RowsOutput, SamplerOutput, StepOutput, StepPlan

MAX_SKIPPED = 64  # waiting sequences that admission looks past in one step
BACKGROUND_ROWS = 64  # in a step, which is how long a real request may have to wait
MIN_TIMED_PREFILL_ROWS = 32  # in a step, for it to measure the cost of prefill
BATCH_WINDOW_POLL = 0.002  # seconds
ENDS_WITH_PREFILL = Task.PREFILL_ONLY, Task.TEACHER_FORCED, Task.EXTERNALLY_COMPUTED

Item = TypeVar("Item")


@dataclass(frozen=True)
class SchedulerConfig:
    options: Options
    token_budget: int  # the most rows in one forward pass
    corrects_drift: bool = True  # False if weights are offloaded, since it costs more passes
    pass_cost_in_rows: int = 0  # on a GPU, the rows that cost as much as one more forward pass
    token_text: Callable[[int], str] = str
    eos_token_ids: Collection[int] = ()  # of a chat message
    new_heal: Callable[[Request], Sequence] | None = None  # None turns healing off


class Scheduler:
    """Any thread may call `add`, `abort` and `supply_token`. The rest needs the step lock."""

    def __init__(
        self, config: SchedulerConfig, cache: KVCacheManager, speculator: Speculator
    ) -> None:
        self.config, self.cache, self.speculator = config, cache, speculator
        self.waiting: list[Sequence] = []  # oldest first, after any that were preempted
        self.running: dict[int, Sequence] = {}  # by request id, in order of admission
        self.arrivals: deque[Sequence] = deque()
        self.aborts: deque[Sequence] = deque()
        self._supplied: deque[tuple[Sequence, int]] = deque()
        self._retries: deque[tuple[int, int]] = deque()  # request ids, with their numbers of rows
        self._is_retrying = False
        self._drafts: dict[Sequence, Draft] = {}  # of the step in progress
        self._prefetcher, self._stats = Prefetcher(cache), RequestStats()
        self._snapshots = SnapshotScheduler(cache, config.options.chunk_size, config.eos_token_ids)
        self._room = Room(cache, self.running, _cache_computed_kv)
        self.healer, self._heal_pace = Healer(config.new_heal, self._room.has_spare), HealPace()
        self._moves = MovePolicy(cache, self.healer.is_enabled)
        self._misses, self._steps = MissExplainer(cache), fairness.StepSharer()
        self._order = fairness.AdmissionOrder()

    def add(self, sequences: list[Sequence]) -> None:
        self.arrivals.extend(sequences)

    def abort(self, sequence: Sequence) -> None:
        """End a sequence before the next step. The KV that it has computed is cached."""
        if sequence.status is not Status.FINISHED:
            self.aborts.append(sequence)

    def supply_token(self, sequence: Sequence, token: int) -> None:
        """Give an externally sampled sequence its next token."""
        self._supplied.append((sequence, token))

    # Before the step.

    def schedule(self) -> StepPlan:
        """Decide what the next step runs."""
        self.process_inputs()
        if plan := self._plan_retry() or self._plan_kv_edit():
            return plan
        self._grow_or_preempt()
        if self._only_decodes() and (heal := self.healer.start()):
            self.waiting.append(heal)
        self._admit()
        return self._plan_kv_edit() or self._plan_forward_pass()

    def process_inputs(self) -> None:
        """Apply what callers have sent since the last step, and drop expired KV."""
        self.cache.drop_expired()
        # A sequence arrives before it is aborted, so taking aborts first misses no arrival.
        aborted, supplied = _drain(self.aborts), _drain(self._supplied)
        self.waiting += _drain(self.arrivals)
        for sequence, token in supplied:
            sequence.append_supplied(token)
        self._abort(aborted)
        if any(self._foreground()):
            spared = self.healer.sequence if self._only_decodes() else None
            self._abort(x for x in self._sequences() if x.request.background and x is not spared)
        self.healer.collect()

    def start_idle_heal(self) -> Sequence | None:
        """Queue the next heal and return it, unless there is other work or nothing to heal."""
        if not self.waiting and not self.running and (heal := self.healer.start()):
            self.waiting.append(heal)
            return heal
        return None

    def wait_for_work(self) -> None:
        """Block briefly after an empty plan, for the batching window or for a tier."""
        if (seconds := self._batch_window_left()) > 0:
            time.sleep(min(seconds, BATCH_WINDOW_POLL))
        else:
            self._prefetcher.wait()

    def _grow_or_preempt(self) -> None:
        """Give each sequence a slot for its next row, preempting others if need be.

        A heal is ended first. The victim after that may be this sequence itself.
        """
        self._room.trim_long_sequences()
        for sequence in list(self.running.values()):
            rope_length = sequence.rope_length_at(len(sequence.tokens))
            if sequence.status is Status.DECODING and rope_length != sequence.rope_length:
                self._preempt(sequence)  # all its KV must be computed again with the new scaling
            while sequence.is_running and not self._room.take_for_next_row(sequence):
                if (heal := self.healer.sequence) and heal.is_running:
                    self._finish(heal)
                else:
                    self._preempt(fairness.preemption_victim(self.running.values()))

    def _preempt(self, sequence: Sequence) -> None:
        """Cache a sequence's KV, free its slots, and put it at the head of the waiting queue.

        That happens when a sequence can get no slot, when its owner has more than its share, when
        it outgrows its RoPE scaling, and when sequences that await their caller block admission.
        """
        self._cache_before_leaving(sequence)
        self.cache.free(sequence.run_state.table)
        del self.running[sequence.request.id]
        sequence.preempt()
        self.waiting.insert(0, sequence)
        self._stats.preemptions += 1

    def _admit(self) -> None:
        """Start waiting sequences in a fair order, while the token budget and the pool allow."""
        if self._batch_window_left() > 0 or not self.waiting:
            return
        skipped: Counter[str] = Counter()  # by owner
        out_of_rows: set[str] = set()
        blocked: dict[str, Sequence] = {}  # each owner's first sequence that has no room
        for sequence in (order := self._order.arrange(self.waiting, self.running.values())):
            owner = sequence.request.owner
            if skipped[owner] > MAX_SKIPPED or owner in out_of_rows or sequence.awaits_token:
                continue
            self._prefetcher.start_next(order)
            if not self._fits_token_budget(sequence, 1):
                out_of_rows.add(owner)
                continue
            ahead = fairness.first_blocking(sequence, blocked.values(), self.running.values())
            prefix = self._prepare_prefix(sequence, ahead)
            if prefix is None:
                skipped[owner] += 1
            elif self._fits(sequence, prefix):
                self._start(sequence, prefix)
                if ahead:
                    ahead.times_overtaken += 1
                if sequence.active_repair:
                    # The move holds its source slots until it has run, so admit no more before it.
                    return
            elif not self.running:
                self._finish(sequence, self._room.refusal(sequence))
            elif all(other.awaits_token for other in self.running.values()):
                # Their caller may supply no token until this very sequence has run.
                self._preempt(next(reversed(self.running.values())))
                return
            elif self._preempt_for(sequence, prefix):
                return
            else:
                blocked.setdefault(owner, sequence)
                skipped[owner] += 1

    def _preempt_for(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Preempt sequences of owners that are over their share, to admit this one.

        Returns False, and preempts nothing, if that would not free enough slots.
        """
        victims = []
        for victim in fairness.victims_for(sequence, self.running.values(), self.cache.num_slots):
            victims.append(victim)
            if self._room.fits(sequence, prefix.slots, without=victims):
                break
        else:
            return False
        for victim in victims:
            self._preempt(victim)
        found = self._prepare_prefix(sequence, None)
        if found is not None and self._fits(sequence, found):
            self._start(sequence, found)
        return True

    def _prepare_prefix(self, sequence: Sequence, blocked: Sequence | None) -> Prefix | None:
        """Load any fetched KV, and return the cached prefix, or None if the sequence must wait."""
        tokens = sequence.tokens
        running = (other.tokens for other in self._sharing_with(sequence))
        if blocked and not policy.may_overtake(blocked.times_overtaken, tokens, running):
            return None
        if (fetch := self._prefetcher.poll(sequence)) is FetchStatus.PENDING:
            return None
        prefix = self._find_prefix(sequence)
        if fetch is FetchStatus.ARRIVED and self._fits(sequence, prefix):
            self._prefetcher.promote()
            prefix = self._find_prefix(sequence)
        prefilling = (
            (other.tokens, other.new_positions())
            for other in self._sharing_with(sequence)
            if other.status is Status.PREFILLING
        )
        if policy.should_wait(tokens[: sequence.lookup.max_prefix], len(prefix), prefilling):
            return None
        return prefix if self._fits_token_budget(sequence, len(tokens) - len(prefix)) else None

    def _start(self, sequence: Sequence, prefix: Prefix) -> None:
        """Admit a sequence: share its cached prefix, and allocate slots for the rest."""
        cache, request, output = self.cache, sequence.request, sequence.output
        repair, count = self._plan_repair(sequence, prefix), len(sequence.tokens) - len(prefix)
        is_dry_run = request.task is Task.DRY_RUN
        if not is_dry_run and not request.background:
            cache.record_hit(prefix, repair.plan.chunk_ranges if repair else (), sequence.lookup)
        output.used_quantized_kv |= bool(cache.quant_state[prefix.slots].any())
        quant_state = QuantState.INHERITED if output.used_quantized_kv else QuantState.NONE
        table = cache.open_table(
            prefix.slots, repair.plan.source_slots if repair else None, quant_state
        )
        sequence.start(RunningState(table, prefix, repair))
        self.waiting.remove(sequence)
        self.running[request.id] = sequence
        self._order.record_start(sequence)
        self._misses.record_start(sequence)

        # A dry run needs slots only for its scoring pass, and may not evict to get them.
        can_score = repair and repair.scoring_pass and count <= cache.num_free
        if not count or (is_dry_run and not can_score):
            self._end_without_output(sequence)
            return
        self._snapshots.start(sequence)
        self._room.take_for_prompt(sequence, count, may_evict=not is_dry_run)

    def _plan_repair(self, sequence: Sequence, prefix: Prefix) -> Repair | None:
        """Decide whether to reuse moved text. The pool must hold its sources and its copies."""
        plan = self._moves.plan(sequence, prefix, self.speculator.step_cost.line())
        if not plan or not self._fits(sequence, prefix, plan.source_slots):
            return None
        tokens, config, is_hybrid = sequence.lookup.tokens, self.config, self._snapshots.is_in_pool
        options = sequence.request.repair_options or config.options
        selection = Selection(plan, tokens, options, config.token_text, is_hybrid)
        repair = Repair(selection, len(tokens), config.corrects_drift, config.pass_cost_in_rows)
        return repair if repair.saves_time else None

    def _plan_kv_edit(self) -> StepPlan | None:
        """Plan the move or the drift operation that a repair is waiting for, if there is one."""
        for request_id, sequence in self.running.items():
            repair = sequence.active_repair
            if repair and (operation := repair.kv_operation(sequence.slots)):
                return StepPlan(kv_edit=KVEdit(request_id, operation, sequence.rope_length))
        return None

    def _plan_forward_pass(self) -> StepPlan:
        """Divide the token budget among the running sequences, and fill the rest with drafts."""
        sequences, budget = list(self.running.values()), self.config.token_budget
        sequences = [x for x in sequences if x.ran_out_of_memory][:1] or sequences
        in_background = self._heal_pace.rows() if any(self._foreground()) else BACKGROUND_ROWS
        wanted = [
            min(x.num_ready_rows, in_background if x.request.background else budget)
            for x in sequences
        ]
        shares = self._steps.share(sequences, wanted, budget)
        shares = [*map(self._room.take_for_rows, sequences, shares)]
        rows = {sequence: count for sequence, count in zip(sequences, shares, strict=True) if count}
        self._drafts = self.speculator.propose(rows, self.config.options.max_step_tokens)
        batch = []
        for sequence, count in rows.items():
            if draft := self._drafts.get(sequence):  # draft tokens may evict, but never preempt
                with_states = self._snapshots.num_available(len(draft.tokens))
                draft.truncate(self._room.append(sequence, with_states))
            tokens = tuple(draft.tokens) if draft else ()
            state = self._snapshots.plan(sequence, count, len(tokens))
            batch.append(sequence.schedule(count, tokens, state))
        return StepPlan(tuple(batch))

    def _plan_retry(self) -> StepPlan | None:
        """Plan one sequence of a forward pass that ran out of memory, to run alone."""
        self._is_retrying, self._drafts = False, {}
        while self._retries:
            request_id, count = self._retries.popleft()
            if sequence := self.running.get(request_id):
                self._is_retrying = True
                return StepPlan((sequence.schedule(count),))
        return None

    # After the step.

    def update(self, plan: StepPlan, output: StepOutput, sampled: list[SamplerOutput]) -> None:
        """Advance the sequences of `plan`, publish their tokens, and finish those that are done."""
        if plan.kv_edit:
            self._finish_kv_edit(self.running[plan.kv_edit.request_id], output)
            return
        self._record_cost(plan, output.seconds)
        for scheduled, computed, result in zip(plan.batch, output.batch, sampled, strict=True):
            sequence = self.running[scheduled.request_id]
            sequence.advance(scheduled.num_rows, computed)
            sequence.sampler = result.sampler or sequence.sampler
            sequence.output.prompt_logprobs += result.prompt_logprobs
            self._snapshots.advance(sequence, scheduled.num_rows)
            repair = sequence.active_repair
            if sequence.request.task is Task.DRY_RUN and not (repair and repair.scoring_pass):
                self._end_without_output(sequence)
            elif sequence.num_computed == len(sequence.tokens):
                self._emit(sequence, result)
            elif result.error:
                self._finish(sequence, result.error)

    def supply_kv(self, sequence: Sequence, count: int) -> None:
        """Record that the caller has written the next `count` slots of a sequence."""
        sequence.advance(count, RowsOutput(None))
        if sequence.num_computed == len(sequence.tokens):
            self._emit(sequence, SamplerOutput())

    def fail(self, plan: StepPlan, error: BaseException, out_of_memory: bool) -> None:
        """End the sequences of a plan that the runner failed on. The cache is left as it was.

        If a forward pass ran out of memory, the cache gives up all it can instead, and each
        sequence gets one more try, alone. If the pass may have overwritten its recurrent state, it
        gets that try from its last snapshot.
        """
        if plan.kv_edit:
            self._finish(self.running[plan.kv_edit.request_id], error)
        elif out_of_memory and self._snapshots.is_in_pool:
            self.cache.shrink(self.cache.num_slots)
            for sequence in [self.running[each.request_id] for each in plan.batch]:
                if sequence.ran_out_of_memory:
                    self._finish(sequence, error)
                else:
                    sequence.ran_out_of_memory, sequence.run_state.snapshots = True, None
                    self._preempt(sequence)
        elif out_of_memory and not self._is_retrying:
            for sequence in self._drafts:
                self.cache.truncate(sequence.run_state.table, len(sequence.tokens))
            self.cache.shrink(self.cache.num_slots)
            self._retries.extend((each.request_id, each.num_rows) for each in plan.batch)
        else:
            for scheduled in plan.batch:
                self._finish(self.running[scheduled.request_id], error)

    def _finish_kv_edit(self, sequence: Sequence, output: StepOutput) -> None:
        repair = sequence.active_repair
        assert repair
        if repair.stage is Stage.MOVE:
            self.cache.release_move_sources(sequence.run_state.table)
        repair.finish_operation(output.kv_sums)
        if sequence.awaits_kv:
            sequence.num_computed = repair.computed_length

    def _emit(self, sequence: Sequence, result: SamplerOutput) -> None:
        """Hand out the tokens or logits of a sequence whose every token has been computed."""
        request, output = sequence.request, sequence.output
        if ends_prefill := sequence.status is Status.PREFILLING:
            sequence.start_decoding()
            if not output.is_prefilled:  # a preempted sequence keeps its first prefill's spans
                output.spans, output.calibrated_from = sequence.spans(), sequence.calibrated_from
                if request.is_user_request and request.uses_cache:
                    self._stats.record_prefill(output)
                    self.healer.add(sequence)
                self._moves.record_prefill(sequence)
        error = result.error
        if request.task is Task.EXTERNALLY_SAMPLED and result.logits is not None:
            sequence.awaits_token = True
            output.unsampled_logits.append(result.logits)
        elif result.tokens:
            error = self._accept_tokens(sequence, result)
        if error or output.finish_reason or request.task in ENDS_WITH_PREFILL:
            self._finish(sequence, error)
        elif ends_prefill:
            _cache_computed_kv(self.cache, sequence)  # so that others can share the prompt at once

    def _accept_tokens(self, sequence: Sequence, result: SamplerOutput) -> BaseException | None:
        """Append sampled tokens until the output ends, and free the slots of rejected drafts."""
        output, known = sequence.output, len(sequence.tokens)
        if not output.token_ids:
            output.first_logits = result.logits
        for sampled in result.tokens:
            takes_new_slot = len(sequence.tokens) == len(sequence.slots)
            try:
                output.add_token(sampled, takes_new_slot and self._room.is_filled_by(sequence))
            except (Exception, KeyboardInterrupt) as error:  # the tokenizer's, for this request
                return error
            sequence.extend([sampled.token])
            if output.finish_reason:
                break
        sequence.num_computed = len(sequence.tokens) - 1
        if draft := self._drafts.get(sequence):
            accepted = sequence.tokens[known:].tolist()
            self._snapshots.accept(sequence, len(accepted))
            self.speculator.record(draft, accepted)
            if sequence.request.is_user_request and sequence.request.uses_cache:
                self._stats.draft_tokens += len(draft.tokens)
                self._stats.accepted_tokens += len(accepted) - 1
        self.cache.truncate(sequence.run_state.table, sequence.num_computed)
        return None if output.finish_reason else result.error

    def _end_without_output(self, sequence: Sequence) -> None:
        """Finish a dry run, or a prefill whose tokens were all cached."""
        repair = sequence.run_state.repair
        sequence.output.spans = sequence.spans()
        sequence.output.num_repairs_not_chosen = repair.num_repairs_not_chosen if repair else 0
        self._finish(sequence)

    def _abort(self, sequences: Iterable[Sequence]) -> None:
        if aborted := set(sequences):
            for sequence in [each for each in self._sequences() if each in aborted]:
                self._finish(sequence)

    def _finish(self, sequence: Sequence, error: BaseException | None = None) -> None:
        """End a sequence and give its slots back. Unless it failed, its KV is cached first."""
        if sequence.request.id in self.running:
            error = error or self._cache_before_leaving(sequence)
            self.cache.free(sequence.run_state.table)
            del self.running[sequence.request.id]
        else:
            self.waiting.remove(sequence)
        sequence.finish(error)
        is_idle = not any(self._foreground())
        self._moves.record_finish(sequence, is_idle)
        if is_idle and (heal := self.healer.sequence):
            self.abort(heal)  # the background thread resumes it

    def _cache_before_leaving(self, sequence: Sequence) -> BudgetError | None:
        """Cache all that a sequence has computed, and return the error if its pin is refused."""
        self._snapshots.save_last(sequence)
        try:
            _cache_computed_kv(self.cache, sequence)
        except BudgetError as refusal:
            return refusal
        return None

    def _record_cost(self, plan: StepPlan, seconds: float) -> None:
        """Give a forward pass's time to the estimates for drafts, fairness, tiers and healing."""
        parts = [rows for scheduled in plan.batch for rows in scheduled.row_groups]
        if not any(rows.early_exit for rows in parts):
            count = sum(len(rows.tokens) for rows in parts)
            self.speculator.step_cost.add(count, seconds, len(parts))
            self._steps.record_pass(count, seconds)
            if count >= MIN_TIMED_PREFILL_ROWS:
                self.cache.tiers.prefill_cost.add(seconds, count)
        if self._only_decodes():
            heal_rows = sum(
                x.num_rows for x in plan.batch if self.running[x.request_id].request.background
            )
            self._heal_pace.record(seconds, len(plan.batch) - bool(heal_rows), heal_rows)

    # Between steps.

    def stats(self) -> dict[str, Any]:
        is_running = [sequence.is_running for sequence in self._foreground()]
        load = {"running_requests": sum(is_running), "waiting_requests": is_running.count(False)}
        healed = {"healed_requests": self.healer.num_healed}
        return self.cache.stats() | self._stats.as_dict() | load | healed

    def reset(self) -> None:
        """Empty the cache and zero the statistics. Only background requests are ended."""
        self._abort(x for x in self._sequences() if x.request.background)
        self.healer.reset()
        self._moves.reset()
        self._prefetcher.discard()
        self.cache.reset()
        self.speculator.reset()
        self._stats = RequestStats()

    def start_over(self, error: BaseException) -> None:
        """Fail the running sequences and forget the cache, after an error in the bookkeeping."""
        for sequence in self.running.values():
            sequence.finish(error)
        self.running.clear()
        self.cache.start_over()

    # Read-only helpers.

    def _sequences(self) -> Iterator[Sequence]:
        yield from self.waiting
        yield from self.running.values()

    def _foreground(self) -> Iterator[Sequence]:
        return (sequence for sequence in self._sequences() if not sequence.request.background)

    def _only_decodes(self) -> bool:
        """Return whether there are foreground sequences, and all of them are decoding."""
        statuses = (sequence.status for sequence in self._foreground())
        return any(self._foreground()) and all(status is Status.DECODING for status in statuses)

    def _batch_window_left(self) -> float:
        """Return the seconds for which an idle engine still waits for more requests."""
        if self.running or not self.waiting:
            return 0
        window = self.config.options.batch_window_ms / 1000
        return self.waiting[0].request.arrival_time + window - time.perf_counter()

    def _find_prefix(self, sequence: Sequence) -> Prefix:
        lookup = self._snapshots.prefix_lookup(sequence)
        return find_prefix(self.cache, lookup) if sequence.reads_cache else Prefix()

    def _sharing_with(self, sequence: Sequence) -> Iterator[Sequence]:
        """Yield the running sequences whose KV `sequence` could reuse."""
        place = sequence.lookup.namespace, sequence.lookup.offset
        for other in self.running.values() if sequence.reads_cache else ():
            other_place = other.lookup.namespace, other.lookup.offset
            if other_place == place and other.request.writes_cache:
                yield other

    def _fits_token_budget(self, sequence: Sequence, count: int) -> bool:
        """Return whether `count` more rows fit beside those of the same owner's sequences."""
        own = [x for x in self.running.values() if x.request.owner == sequence.request.owner]
        wanted, rows_left = [x.num_ready_rows for x in own], [x.num_rows_left for x in own]
        return policy.has_rows(wanted, count, self.config.token_budget, rows_left)

    def _fits(self, sequence: Sequence, prefix: Prefix, move_sources: Ints | None = None) -> bool:
        has_state = bool(self._snapshots.num_available(1))
        return has_state and self._room.fits(sequence, prefix.slots, move_sources)


def _cache_computed_kv(cache: KVCacheManager, sequence: Sequence) -> None:
    request = sequence.request
    if request.writes_cache:
        kv, retention = sequence.computed_kv(), request.retention
        if retention and len(kv.tokens) < len(request.prompt):  # an aborted `warm` pins nothing
            retention = replace(retention, pin=False)
        sequence.output.chunks_stored += cache.store(
            kv, retention, request.generation, request.expendable_from
        )


def _drain(queue: deque[Item]) -> list[Item]:
    """Take the items that are in `queue` now, while other threads may append more."""
    return [queue.popleft() for _ in range(len(queue))]
