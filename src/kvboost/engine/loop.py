"""The step loop. Reading, repair and decoding differ only in the rows that they ask for."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost import schedule
from kvboost.arrays import Ints
from kvboost.decode import Reply
from kvboost.engine.cache import Cache
from kvboost.engine.labels import Labels
from kvboost.engine.loading import Loader
from kvboost.engine.request import Request
from kvboost.engine.running import Running
from kvboost.engine.sequence import Sequence
from kvboost.engine.snapshots import Snapshotter
from kvboost.engine.speculation import Drafter, Guesses, Speculator
from kvboost.errors import BudgetError
from kvboost.index import Prefix, Reading
from kvboost.kv import Loss
from kvboost.model import Mover, Output, Rows, Runner
from kvboost.options import Options, Speculation
from kvboost.reuse import Plan, Repair, plan_moves

BACKGROUND_ROWS = 64  # in a step, which is how long a real request may have to wait
LOOK_AHEAD = 64  # waiting requests that a later one may overtake
NAP = 0.002  # seconds
READING_ROWS = 32  # in a step, for it to show what reading a prompt costs


class Loop:
    """Any thread may append to `arriving`; all else is for one thread at a time."""

    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        options: Options,
        spelling: Callable[[int], str],
        message_ends: Collection[int],
        drafter: Drafter | None,
    ) -> None:
        self._snapshots = Snapshotter(runner, cache, options.chunk_size, message_ends)
        looks_up = options.speculation in (Speculation.AUTO, Speculation.LOOKUP)
        self.speculator = Speculator(cache, looks_up and runner.shares_passes, drafter)
        self._rows = max(options.max_step_tokens, runner.takes_whole_prompts * runner.context)
        self.runner = runner
        self.cache = cache
        self.arriving: deque[Request] = deque()
        self._options, self._spelling = options, spelling
        self._loader = Loader(cache)
        self._waiting: list[Request] = []
        self._running = Running(cache)

    def step(self) -> None:
        """Run one forward pass."""
        try:
            self.tidy()
            self._grow()
            self._admit()
            shares = schedule.share_rows(self._running.wanted(), self._budget())
            work = {each: count for each, count in zip(self._running, shares, strict=True) if count}
            if work:
                self._run(work)
            else:
                self._loader.wait()
        except BaseException as error:
            # Not the model's failure nor a request's, so the books may be torn: trust none of them.
            for sequence in self._running:
                sequence.request.end(error)
            self._running.clear()
            self.cache.start_over()
            raise

    def tidy(self) -> None:
        """Take in new requests, and let go of those whose callers left."""
        self.cache.tidy()
        while self.arriving:
            self._waiting.append(self.arriving.popleft())
            self._waiting[-1].scaling = self.runner.scaling
        live = [each for each in self._requests() if not each.cancelled]
        if not all(each.background for each in live):
            self.drop_background()
        else:
            self._drop_cancelled()

    def stats(self) -> dict[str, Any]:
        load = {"running_requests": len(self._running), "waiting_requests": len(self._waiting)}
        return self.cache.stats() | load

    def reset(self) -> None:
        """Empty the cache. Requests go on, except those in the background."""
        self.drop_background()
        self._loader.drop()
        self.cache.reset()
        if self.speculator.drafter:
            self.speculator.drafter.reset()

    def drop_background(self) -> None:
        for request in self._requests():
            if request.background:
                request.cancelled = True
        self._drop_cancelled()

    def _drop_cancelled(self) -> None:
        for request in [each for each in self._waiting if each.cancelled]:
            self._dismiss(request)
        for sequence in [each for each in self._running if each.request.cancelled]:
            self._finish(sequence)

    def _requests(self) -> list[Request]:
        return self._waiting + [sequence.request for sequence in self._running]

    def _budget(self) -> int:
        idle = any(sequence.request.background for sequence in self._running)
        return min(self._rows, BACKGROUND_ROWS) if idle else self._rows

    def _admit(self) -> None:
        """Start waiting requests, oldest first, while the step has rows and the pool has room."""
        if self._gathers():
            return
        running, budget = self._running, self._rows
        passed_over, blocked = 0, None  # the first that has no room
        for request in list(self._waiting):
            self._loader.look_ahead(self._waiting)
            if passed_over > LOOK_AHEAD or not schedule.has_rows(running.wanted(), 1, budget):
                return
            if request.awaits_token:
                continue
            request.catch_up()  # it may have been fed since it paused
            behind = blocked and not schedule.may_overtake(
                blocked.overtaken, request.prompt, running.texts_for(request)
            )
            if behind or (self._loader.awaits(request) and not self._loader.has_arrived(request)):
                passed_over += 1
                continue
            prefix = self.cache.prefix(request)
            if not request.loaded and running.leave_room(request, prefix.slots, len(prefix)):
                self._loader.promote(running.in_use)
                prefix = self.cache.prefix(request)
            rows, reusable = len(request.prompt) - len(prefix), request.prompt[: request.reusable]
            waits = schedule.should_wait(reusable, len(prefix), running.being_read_for(request))
            if waits or not schedule.has_rows(running.wanted(), rows, budget):
                passed_over += 1
            elif running.leave_room(request, prefix.slots, len(prefix)):
                self._start(request, prefix)
                if blocked:
                    blocked.overtaken += 1
            elif running and all(each.request.awaits_token for each in running):
                self._pause(running[-1])  # their caller may be waiting for this very request
                return
            elif running:
                blocked, passed_over = blocked or request, passed_over + 1
            else:
                self._dismiss(request, running.crowded_out(request))

    def _gathers(self) -> bool:
        """An idle engine may wait a little for more requests."""
        if self._running or not self._waiting:
            return False
        left = self._waiting[0].arrived + self._options.batch_window_ms / 1000 - time.perf_counter()
        if left > 0:
            time.sleep(min(left, NAP))
        return left > 0

    def _grow(self) -> None:
        """Give each reply a slot for its newest token. Where there is none, the youngest pauses."""
        for sequence in [each for each in self._running if not len(each.pending)]:
            request = sequence.request
            if request.awaits_token or sequence not in self._running:
                continue
            if request.reach_at(len(sequence.tokens) + 1) != request.reach:
                self._pause(sequence)
            while sequence in self._running and not self._running.leave_a_slot():
                self._pause(next(each for each in reversed(self._running) if each.prompt_is_read))
            if sequence in self._running and (reply := sequence.request.reply):
                sequence.append(reply.tokens[-1:], self._take(sequence.request, 1))

    def _pause(self, sequence: Sequence) -> None:
        self._snapshots.take(sequence, self._running.in_use)
        self._store(sequence.request, sequence.reading())
        self.cache.pool.slots.release(sequence.slots)
        self._running.remove(sequence)
        sequence.request.pause()
        self._waiting.insert(0, sequence.request)
        self.cache.tally["pauses"] += 1

    def _dismiss(self, request: Request, error: BaseException | None = None) -> None:
        self._waiting.remove(request)
        request.end(error)

    def _plan(self, request: Request, prefix: Prefix) -> Plan | None:
        plan = plan_moves(self.cache.matches(request, prefix), len(prefix), len(request.prompt))
        # Originals and copies stand in the pool together while the text moves.
        if not plan or not self._running.leave_room(
            request, np.append(prefix.slots, plan.sources), len(prefix)
        ):
            return None
        return plan

    def _start(self, request: Request, prefix: Prefix) -> None:
        pool, needed = self.cache.pool, len(request.prompt) - len(prefix)
        plan = self._plan(request, prefix)
        options = request.repair or self._options
        corrects = not self.runner.takes_whole_prompts  # which would cost another pass
        repair = Repair(plan, request.prompt, options, self._spelling, corrects) if plan else None
        if not request.dry:
            self.cache.index.touch(prefix.chunks, plan.pieces if plan else ())
        request.quantized |= bool(pool.loss[prefix.slots].any())
        # Text to warm may be all cached. A dry request needs only its trial, and may not evict.
        if not needed or (
            request.dry and not (repair and repair.scorer and needed <= pool.slots.free)
        ):
            request.spans = Labels(len(request.prompt), prefix, repair).spans()
            request.unlocated_repairs = repair.budget - len(repair.certain()) if repair else 0
            own = request.prompt, prefix.slots, prefix.exact, prefix.copied, None, request.offset
            self._dismiss(request, self._store(request, Reading(request.namespace, *own)))
            return

        # Making room evicts chunks, perhaps the very ones that were matched.
        originals = np.unique(plan.sources) if plan else prefix.slots[:0]
        pool.slots.share(originals)
        pool.slots.share(prefix.slots)
        carry = self.runner.resume(pool, prefix.slots)
        fresh = self._take(request, needed, prefix.slots, originals)
        sequence = Sequence(request, prefix, fresh, repair, carry)
        self._snapshots.plan(sequence)
        self._running.append(sequence)
        self._waiting.remove(request)
        if plan:
            with self._failing([sequence]):
                mover, targets = self._mover(request), sequence.slots[plan.targets]
                mover.move(plan.sources, targets, plan.origins, plan.targets)
                sequence.correct(mover)
        pool.slots.release(originals)

    def _mover(self, request: Request) -> Mover:
        pool, frequencies = self.cache.pool, self.runner.frequencies(request.reach)
        return Mover(self.runner.kernels, pool.kv, frequencies, pool.pager)

    def _take(self, request: Request, count: int, *held: Ints) -> Ints:
        def in_use() -> list[Ints]:
            return [*self._running.in_use(), *held]

        if held and not request.dry:
            self.cache.relieve(count, in_use)
        return self.cache.take(count, in_use, Loss.INHERITED if request.quantized else Loss.NONE)

    def _run(self, work: dict[Sequence, int]) -> None:
        outputs: dict[Sequence, Output] = {}
        guesses = self._guess(work)
        with self._failing(work):
            batch = [(each, rows) for each, count in work.items() for rows in each.rows(count)]
            given = self._pass([rows for _, rows in batch])
            outputs = {each: output for (each, _), output in zip(batch, given, strict=True)}
        for sequence, output in outputs.items():
            sequence.advance(work[sequence], output)
            self._snapshots.take_if_due(sequence, self._running.in_use)
            if sequence.request.dry and not sequence.choosing:
                sequence.request.spans = sequence.labels.spans()
                self._retire(sequence)
            elif not len(sequence.pending):
                self._conclude(sequence, output, guesses.get(sequence))
            else:
                with self._failing([sequence]):
                    sequence.correct(self._mover(sequence.request))

    def _guess(self, work: dict[Sequence, int]) -> dict[Sequence, Guesses]:
        """Adds the guesses' rows to `work`, as far as there are slots."""
        made = self.speculator.guess(work, self._options.max_step_tokens)
        for sequence, guesses in made.items():
            self.cache.make_room(len(guesses.tokens), self._running.in_use)
            guesses.cut(self.cache.pool.slots.free)
            if count := len(guesses.tokens):
                sequence.guess(guesses.tokens, self._take(sequence.request, count))
                work[sequence] += count
        return made

    def _pass(self, batch: list[Rows]) -> list[Output]:
        """If memory runs out, the cache gives up all it can and the pass is tried once more."""
        pool, start = self.cache.pool, time.perf_counter()
        try:
            outputs = self.runner.run(batch, pool)
        except (MemoryError, RuntimeError) as error:
            if not _is_lack_of_memory(error):
                raise
            self.cache.shrink(pool.slots.total, self._running.in_use)
            return self.runner.run(batch, pool)
        count, seconds = sum(len(rows.tokens) for rows in batch), time.perf_counter() - start
        if not any(rows.shallow for rows in batch):
            self.speculator.cost.add(count, seconds, len(batch))
            if count >= READING_ROWS:
                self.cache.tiers.computing.add(seconds, count)
        return outputs

    def _conclude(self, sequence: Sequence, output: Output, guesses: Guesses | None) -> None:
        """The sequence has no rows left: give it its next token, or let it go."""
        request, reply = sequence.request, sequence.request.reply
        prompt_ends, sequence.prompt_is_read = not sequence.prompt_is_read, True
        if prompt_ends and not request.spans:  # or else it has paused
            request.spans = sequence.labels.spans()
            if request.counted and request.uses_cache:
                self.cache.tally.add(request)
        if reply and output.logits is not None:
            with self._failing([sequence]):
                given = self._extend(sequence, reply, output.logits)
            if request.over:
                return
            self.cache.pool.slots.release(sequence.reject(sequence.guessed + 1 - len(given)))
            if guesses:
                self.speculator.learn(guesses, given)
        if not reply or reply.finish_reason:
            self._finish(sequence)
        elif prompt_ends:
            self._store(request, sequence.reading())

    def _extend(self, sequence: Sequence, reply: Reply, logits: Tensor) -> list[int]:
        """A token from each last row in turn, for as long as the next row was guessed right."""
        known, given = len(sequence.tokens) - sequence.guessed, []
        for end, row in enumerate(logits[-1 - sequence.guessed :], known):
            if end == len(sequence.tokens) and self._running.fill_the_pool():
                reply.limit = len(reply.tokens) + 1
            sequence.request.give(piece := reply.extend(row, sequence.tokens[:end]))
            given.append(piece.token)
            if reply.finish_reason or sequence.tokens[end : end + 1].tolist() != [piece.token]:
                break
        return given

    @contextmanager
    def _failing(self, sequences: Iterable[Sequence]) -> Iterator[None]:
        """A failure here ends these sequences alone. The block must leave the books untouched."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            for sequence in sequences:
                self._retire(sequence, error)

    def _store(self, request: Request, reading: Reading) -> BudgetError | None:
        terms = request.terms
        if terms and len(reading.tokens) < len(request.prompt):  # its caller left
            terms = replace(terms, pin=False)
        keep = request.reply.generation if request.reply else None
        try:
            request.chunks_stored += self.cache.store(reading, terms, keep) if request.stores else 0
        except BudgetError as error:
            return error
        return None

    def _finish(self, sequence: Sequence) -> None:
        self._snapshots.take(sequence, self._running.in_use)
        self._retire(sequence, self._store(sequence.request, sequence.reading()))

    def _retire(self, sequence: Sequence, error: BaseException | None = None) -> None:
        self.cache.pool.slots.release(sequence.slots)
        sequence.request.end(error)
        self._running.remove(sequence)


def _is_lack_of_memory(error: Exception) -> bool:
    """PyTorch's CPU allocator raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )
