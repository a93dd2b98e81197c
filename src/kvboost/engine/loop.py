"""The step loop. Reading, repair and decoding differ only in the rows that they ask for."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from kvboost import schedule
from kvboost.arrays import Ints
from kvboost.engine.cache import Cache
from kvboost.engine.labels import Labels
from kvboost.engine.loading import Loader
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.errors import BudgetError
from kvboost.index import Prefix, Reading
from kvboost.kv import Loss
from kvboost.model import Output, Rows, Runner
from kvboost.options import Options
from kvboost.results import TokenKind
from kvboost.reuse import Plan, Repair, plan_moves
from kvboost.schedule import Claim

BACKGROUND_ROWS = 64  # in a step, which is how long a real request may have to wait
LOOK_AHEAD = 64  # waiting requests that a later one may overtake
READING_ROWS = 32  # in a step, for it to show what reading a prompt costs


class Loop:
    """Any thread may append to `arriving`; all else is for one thread at a time."""

    def __init__(
        self, runner: Runner, cache: Cache, options: Options, spelling: Callable[[int], str]
    ) -> None:
        self.runner = runner
        self.cache = cache
        self.arriving: deque[Request] = deque()
        self._options, self._spelling = options, spelling
        self._loader = Loader(cache)
        self._waiting: list[Request] = []
        self._running: list[Sequence] = []

    def step(self) -> None:
        """Run one forward pass."""
        try:
            self.tidy()
            self._admit()
            shares = schedule.share_rows(self._wanted(), self._budget())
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
        live = [each for each in self._requests() if not each.cancelled]
        if not all(each.background for each in live):
            self.drop_background()
        else:
            self._drop_cancelled()

    def reset(self) -> None:
        """Empty the cache. Requests go on, except those in the background."""
        self.drop_background()
        self._loader.drop()
        self.cache.reset()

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
        return (
            min(self._options.max_step_tokens, BACKGROUND_ROWS)
            if idle
            else self._options.max_step_tokens
        )

    def _wanted(self) -> list[int]:
        return [sequence.wanted for sequence in self._running]

    def _admit(self) -> None:
        """Start waiting requests, oldest first, while the step has rows and the pool has room."""
        budget, passed_over = self._options.max_step_tokens, 0
        for request in list(self._waiting):
            self._loader.look_ahead(self._waiting)
            if passed_over > LOOK_AHEAD or not schedule.has_rows(self._wanted(), 1, budget):
                return
            if self._loader.awaits(request) and not self._loader.has_arrived(request):
                passed_over += 1
                continue
            prefix = self.cache.prefix(request)
            if not request.loaded and self._fits(request, prefix.slots, len(prefix)):
                self._loader.promote(self._in_use)
                prefix = self.cache.prefix(request)
            rows, reusable = len(request.prompt) - len(prefix), request.prompt[: request.reusable]
            waits = schedule.should_wait(reusable, len(prefix), self._being_read_for(request))
            if waits or not schedule.has_rows(self._wanted(), rows, budget):
                passed_over += 1
            elif self._fits(request, prefix.slots, len(prefix)):
                self._start(request, prefix)
            elif self._running:
                return
            else:
                self._dismiss(request, self._crowded_out(request))

    def _crowded_out(self, request: Request) -> BudgetError:
        pinned, total = len(self.cache.keeper.pinned_slots), self.cache.pool.slots.total
        return BudgetError(
            f"the prompt and its reply may take {request.most_slots:,} tokens of KV, but "
            f"{pinned:,} of the cache's {total:,} are pinned; pin less, or raise max_cache_bytes"
        )

    def _dismiss(self, request: Request, error: BaseException | None = None) -> None:
        self._waiting.remove(request)
        request.end(error)

    def _in_use(self) -> list[Ints]:
        return [sequence.slots for sequence in self._running]

    def _being_read_for(self, request: Request) -> Iterator[tuple[Ints, Ints]]:
        """Prompts that `request` will find in the cache once they are read."""
        for sequence in self._running if request.uses_cache else ():
            other = sequence.request
            alike = (other.namespace, other.offset) == (request.namespace, request.offset)
            if alike and other.stores and not sequence.prompt_is_read:
                yield other.prompt, sequence.labels.of(TokenKind.NEW)

    def _fits(self, request: Request, held: Ints, in_place: int) -> bool:
        claims = [sequence.claim() for sequence in self._running]
        claims += (
            Claim(held, request.most_slots - in_place),
            Claim(self.cache.keeper.pinned_slots, 0),
        )
        return schedule.fits(claims, self.cache.pool.slots.total)

    def _plan(self, request: Request, prefix: Prefix) -> Plan | None:
        plan = plan_moves(self.cache.matches(request, prefix), len(prefix), len(request.prompt))
        # Originals and copies stand in the pool together while the text moves.
        if not plan or not self._fits(request, np.append(prefix.slots, plan.sources), len(prefix)):
            return None
        return plan

    def _start(self, request: Request, prefix: Prefix) -> None:
        pool, needed = self.cache.pool, len(request.prompt) - len(prefix)
        plan = self._plan(request, prefix)
        options = request.repair or self._options
        repair = Repair(plan, request.prompt, options, self._spelling) if plan else None
        if not request.dry:
            self.cache.index.touch(prefix.chunks, plan.pieces if plan else ())
        request.quantized = bool(pool.loss[prefix.slots].any())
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
        sequence = Sequence(
            request, prefix, self._take(request, needed, prefix.slots, originals), repair
        )
        self._running.append(sequence)
        self._waiting.remove(request)
        if plan:
            with self._failing([sequence]):
                targets = sequence.slots[plan.targets]
                self.runner.move(pool, plan.sources, targets, plan.origins, plan.targets)
                sequence.correct(self.runner, pool)
        pool.slots.release(originals)

    def _take(self, request: Request, count: int, *held: Ints) -> Ints:
        def in_use() -> list[Ints]:
            return [*self._in_use(), *held]

        if held and not request.dry:
            self.cache.relieve(count, in_use)
        return self.cache.take(count, in_use, Loss.INHERITED if request.quantized else Loss.NONE)

    def _run(self, work: dict[Sequence, int]) -> None:
        outputs: dict[Sequence, Output] = {}
        with self._failing(work):
            batch = [(each, rows) for each, count in work.items() for rows in each.rows(count)]
            given = self._pass([rows for _, rows in batch])
            outputs = {each: output for (each, _), output in zip(batch, given, strict=True)}
        for sequence, output in outputs.items():
            sequence.advance(work[sequence], output)
            if sequence.request.dry and not sequence.choosing:
                sequence.request.spans = sequence.labels.spans()
                self._retire(sequence)
            elif not len(sequence.pending):
                self._conclude(sequence, output)
            else:
                with self._failing([sequence]):
                    sequence.correct(self.runner, self.cache.pool)

    def _pass(self, batch: list[Rows]) -> list[Output]:
        """If memory runs out, the cache gives up all it can and the pass is tried once more."""
        pool, start = self.cache.pool, time.perf_counter()
        try:
            outputs = self.runner.run(batch, pool)
        except (MemoryError, RuntimeError) as error:
            if not _is_lack_of_memory(error):
                raise
            self.cache.shrink(pool.slots.total, self._in_use)
            return self.runner.run(batch, pool)
        count = sum(len(rows.tokens) for rows in batch)
        if count >= READING_ROWS and not any(rows.shallow for rows in batch):
            self.cache.tiers.computing.add(time.perf_counter() - start, count)
        return outputs

    def _conclude(self, sequence: Sequence, output: Output) -> None:
        """The sequence has no rows left: give it its next token, or let it go."""
        request, reply = sequence.request, sequence.request.reply
        prompt_ends, sequence.prompt_is_read = not sequence.prompt_is_read, True
        if prompt_ends:
            request.spans = sequence.labels.spans()
            if request.counted and request.uses_cache:
                self.cache.tally.add(request)
        if reply and output.logits is not None:
            with self._failing([sequence]):
                request.pieces.append(reply.extend(output.logits, sequence.tokens))
            if request.over:
                return
        if reply and not reply.finish_reason:
            if prompt_ends:
                self._store(request, sequence.reading())
            sequence.append(reply.tokens[-1:], self._take(request, 1))
        else:
            self._finish(sequence)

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
        try:
            request.chunks_stored += self.cache.store(reading, terms) if request.stores else 0
        except BudgetError as error:
            return error
        return None

    def _finish(self, sequence: Sequence) -> None:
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
