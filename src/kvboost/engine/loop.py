"""The step loop. Reading, repair and decoding differ only in the rows that they ask for."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from kvboost import schedule
from kvboost.arrays import Ints
from kvboost.engine.cache import Cache
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.index import Prefix
from kvboost.model import Output, Runner
from kvboost.options import GenerationMode, Options
from kvboost.reuse import Plan, Repair, plan_moves, worth_continuing
from kvboost.schedule import Claim

LOOK_AHEAD = 64  # waiting requests that a later one may overtake


class Loop:
    """Any thread may append to `arriving`; all else is for one thread at a time."""

    def __init__(self, runner: Runner, cache: Cache, options: Options) -> None:
        self.runner = runner
        self.cache = cache
        self.arriving: deque[Request] = deque()
        self._options = options
        self._waiting: list[Request] = []
        self._running: list[Sequence] = []

    def step(self) -> None:
        """Run one forward pass."""
        try:
            self.tidy()
            self._admit()
            shares = schedule.share_rows(self._wanted(), self._options.max_step_tokens)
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
        self._waiting = [request for request in self._waiting if not request.cancelled]
        for sequence in [each for each in self._running if each.request.cancelled]:
            self._store(sequence)
            self._retire(sequence)

    def _wanted(self) -> list[int]:
        return [len(sequence.pending) for sequence in self._running]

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
            if alike and other.uses_cache and not sequence.prompt_is_read:
                yield other.prompt, sequence.new_positions()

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
        self.cache.index.touch([chunk for match in matches for chunk in match.chunks])
        return plan

    def _start(self, request: Request, prefix: Prefix) -> None:
        pool = self.cache.pool
        plan = self._plan(request, prefix)
        self.cache.index.touch(prefix.chunks)
        # Making room evicts chunks, perhaps the very ones that were matched.
        originals = np.unique(plan.sources) if plan else prefix.slots[:0]
        pool.slots.share(originals)
        pool.slots.share(prefix.slots)
        sequence = Sequence(request, prefix, self.cache.take(len(request.prompt) - len(prefix)))
        self._running.append(sequence)
        self._waiting.remove(request)
        if plan:
            with self._failing([sequence]):
                targets = sequence.slots[plan.targets]
                self.runner.move(pool, plan.sources, targets, plan.origins, plan.targets)
                sequence.adopt(Repair(plan, self._options))
        elif not len(sequence.pending):  # text to warm that is all cached
            self._retire(sequence)
        pool.slots.release(originals)

    def _run(self, work: dict[Sequence, int]) -> None:
        outputs: list[Output] = []
        with self._failing(work):
            batch = [sequence.rows(count) for sequence, count in work.items()]
            outputs = self.runner.run(batch, self.cache.pool)
        for (sequence, count), output in zip(work.items(), outputs, strict=False):
            sequence.advance(count, output)
            if not len(sequence.pending):
                self._conclude(sequence, output)

    def _conclude(self, sequence: Sequence, output: Output) -> None:
        """The sequence has no rows left: give it its next token, or let it go."""
        request, reply = sequence.request, sequence.request.reply
        prompt_ends, sequence.prompt_is_read = not sequence.prompt_is_read, True
        if prompt_ends:
            request.spans = sequence.spans()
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
        if sequence.request.uses_cache:
            sequence.request.chunks_stored += self.cache.store(sequence.reading())

    def _retire(self, sequence: Sequence, error: BaseException | None = None) -> None:
        self.cache.pool.slots.release(sequence.slots)
        sequence.request.end(error)
        self._running.remove(sequence)
