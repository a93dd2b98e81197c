"""The step loop. Reading, repair and decoding differ only in the rows that they ask for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from kvboost import schedule
from kvboost.arrays import Ints
from kvboost.engine.cache import Cache
from kvboost.engine.labels import Labels
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.index import Prefix
from kvboost.model import Output, Runner
from kvboost.options import GenerationMode, Options
from kvboost.results import TokenKind
from kvboost.reuse import Plan, Repair, plan_moves, worth_continuing
from kvboost.schedule import Claim

BACKGROUND_ROWS = 64  # in a step, which is how long a real request may have to wait
LOOK_AHEAD = 64  # waiting requests that a later one may overtake


class Loop:
    """Any thread may append to `arriving`; all else is for one thread at a time."""

    def __init__(
        self, runner: Runner, cache: Cache, options: Options, spelling: Callable[[int], str]
    ) -> None:
        self.runner = runner
        self.cache = cache
        self.arriving: deque[Request] = deque()
        self._options, self._spelling = options, spelling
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
        except BaseException as error:
            # Not the model's failure nor a request's, so the books may be torn: trust none of them.
            for sequence in self._running:
                sequence.request.end(error)
            self._running.clear()
            self.cache.start_over()
            raise

    def tidy(self) -> None:
        """Take in new requests, and let go of those whose callers left."""
        while self.arriving:
            self._waiting.append(self.arriving.popleft())
        live = [each for each in self._requests() if not each.cancelled]
        if not all(each.background for each in live):
            self.drop_background()
        else:
            self._drop_cancelled()

    def drop_background(self) -> None:
        for request in self._requests():
            if request.background:
                request.cancelled = True
        self._drop_cancelled()

    def _drop_cancelled(self) -> None:
        for request in [each for each in self._waiting if each.cancelled]:
            self._waiting.remove(request)
            request.end(None)
        for sequence in [each for each in self._running if each.request.cancelled]:
            self._store(sequence)
            self._retire(sequence)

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
            if passed_over > LOOK_AHEAD or not schedule.has_rows(self._wanted(), 1, budget):
                return
            prefix = self._prefix(request)
            rows, reusable = len(request.prompt) - len(prefix), request.prompt[: request.reusable]
            waits = schedule.should_wait(reusable, len(prefix), self._being_read_for(request))
            if waits or not schedule.has_rows(self._wanted(), rows, budget):
                passed_over += 1
            elif self._fits(request, prefix.slots, len(prefix)):
                self._start(request, prefix)
            else:
                return

    def _prefix(self, request: Request) -> Prefix:
        if not request.uses_cache:
            return Prefix()
        index, prompt = self.cache.index, request.prompt
        prefix = index.exact_prefix(request.namespace, prompt, request.offset)
        if request.mode is GenerationMode.CHUNK_KV_REUSE:
            longer = index.continued(request.namespace, prompt, prefix)
            if worth_continuing(len(prefix), len(longer), len(prompt)):
                prefix = longer
        return prefix.cut(request.reusable)

    def _being_read_for(self, request: Request) -> Iterator[tuple[Ints, Ints]]:
        """Prompts that `request` will find in the cache once they are read."""
        for sequence in self._running if request.uses_cache else ():
            other = sequence.request
            alike = (other.namespace, other.offset) == (request.namespace, request.offset)
            if alike and other.stores and not sequence.prompt_is_read:
                yield other.prompt, sequence.labels.of(TokenKind.NEW)

    def _fits(self, request: Request, held: Ints, in_place: int) -> bool:
        claims = [sequence.claim() for sequence in self._running]
        claims.append(Claim(held, request.most_slots - in_place))
        return schedule.fits(claims, self.cache.pool.slots.total)

    def _plan(self, request: Request, prefix: Prefix) -> Plan | None:
        if request.mode is not GenerationMode.CHUNK_KV_REUSE:
            return None
        matches = self.cache.index.moved(request.namespace, request.prompt, len(prefix))
        plan = plan_moves(matches, len(prefix), len(request.prompt))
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
            self.cache.index.touch([*prefix.chunks, *(plan.chunks if plan else ())])
        # Text to warm may be all cached. A dry request needs only its trial, and may not evict.
        if not needed or (
            request.dry and not (repair and repair.scorer and needed <= pool.slots.free)
        ):
            request.spans = Labels(len(request.prompt), prefix, repair).spans()
            request.unlocated_repairs = repair.budget - len(repair.certain()) if repair else 0
            self._waiting.remove(request)
            request.end(None)
            return

        # Making room evicts chunks, perhaps the very ones that were matched.
        originals = np.unique(plan.sources) if plan else prefix.slots[:0]
        pool.slots.share(originals)
        pool.slots.share(prefix.slots)
        sequence = Sequence(request, prefix, self.cache.take(needed), repair)
        self._running.append(sequence)
        self._waiting.remove(request)
        if plan:
            with self._failing([sequence]):
                targets = sequence.slots[plan.targets]
                self.runner.move(pool, plan.sources, targets, plan.origins, plan.targets)
                sequence.correct(self.runner, pool)
        pool.slots.release(originals)

    def _run(self, work: dict[Sequence, int]) -> None:
        outputs: dict[Sequence, Output] = {}
        with self._failing(work):
            batch = [(each, rows) for each, count in work.items() for rows in each.rows(count)]
            given = self.runner.run([rows for _, rows in batch], self.cache.pool)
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

    def _conclude(self, sequence: Sequence, output: Output) -> None:
        """The sequence has no rows left: give it its next token, or let it go."""
        request, reply = sequence.request, sequence.request.reply
        prompt_ends, sequence.prompt_is_read = not sequence.prompt_is_read, True
        if prompt_ends:
            request.spans = sequence.labels.spans()
            if request.counted and request.uses_cache:
                self.cache.count(request)
        if reply and output.logits is not None:
            with self._failing([sequence]):
                request.pieces.append(reply.extend(output.logits, sequence.tokens))
            if request.over:
                return
        if reply and not reply.finish_reason:
            if prompt_ends:
                self._store(sequence)
            sequence.append(reply.tokens[-1], self.cache.take(1))
        else:
            self._store(sequence)
            self._retire(sequence)

    @contextmanager
    def _failing(self, sequences: Iterable[Sequence]) -> Iterator[None]:
        """A failure here ends these sequences alone. The block must leave the books untouched."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            for sequence in sequences:
                self._retire(sequence, error)

    def _store(self, sequence: Sequence) -> None:
        if sequence.request.stores:
            sequence.request.chunks_stored += self.cache.store(sequence.reading())

    def _retire(self, sequence: Sequence, error: BaseException | None = None) -> None:
        self.cache.pool.slots.release(sequence.slots)
        sequence.request.end(error)
        self._running.remove(sequence)
