"""The step loop. Reading, repair and decoding differ only in the rows that they ask for."""

from collections import deque
from collections.abc import Iterator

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
        """Run one forward pass. A failure ends the requests that were running, and only those."""
        try:
            self.tidy()
            self._admit()
            wanted = [len(sequence.pending) for sequence in self._running]
            shares = schedule.share_rows(wanted, self._options.max_step_tokens)
            work = [pair for pair in zip(self._running, shares, strict=True) if pair[1]]
            if work:
                batch = [sequence.rows(count) for sequence, count in work]
                outputs = self.runner.run(batch, self.cache.pool)
                for (sequence, count), output in zip(work, outputs, strict=True):
                    self._advance(sequence, count, output)
        except BaseException as error:
            if not self._running:
                raise
            for sequence in list(self._running):
                self._retire(sequence, error)

    def tidy(self) -> None:
        """Take in new requests, and let go of those whose callers left."""
        while self.arriving:
            self._waiting.append(self.arriving.popleft())
        self._waiting = [request for request in self._waiting if not request.cancelled]
        for sequence in [each for each in self._running if each.request.cancelled]:
            self._store(sequence)
            self._retire(sequence)

    def _admit(self) -> None:
        """Start waiting requests, oldest first, while the step has rows and the pool has room."""
        rows = sum(len(sequence.pending) for sequence in self._running)
        for request in list(self._waiting):
            if rows >= self._options.max_step_tokens:
                return
            prefix = self._prefix(request)
            wanted = request.prompt[: request.reusable]
            if schedule.should_wait(wanted, len(prefix), self._being_read_for(request)):
                continue
            if not self._fits(request, prefix.slots, len(prefix)):
                return
            self._waiting.remove(request)
            rows += len(self._start(request, prefix).pending)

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

    def _being_read_for(self, request: Request) -> Iterator[Ints]:
        """Prompts that `request` will find in the cache once they are read."""
        for sequence in self._running if request.uses_cache else ():
            other = sequence.request
            alike = (other.namespace, other.offset) == (request.namespace, request.offset)
            if alike and other.uses_cache and not sequence.prompt_is_read:
                yield other.prompt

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

    def _start(self, request: Request, prefix: Prefix) -> Sequence:
        pool = self.cache.pool
        plan = self._plan(request, prefix)
        self.cache.index.touch(prefix.chunks)
        # Making room evicts chunks, perhaps the very ones that were matched.
        originals = np.unique(plan.sources) if plan else prefix.slots[:0]
        pool.slots.share(originals)
        pool.slots.share(prefix.slots)
        try:
            sequence = Sequence(request, prefix, self.cache.take(len(request.prompt) - len(prefix)))
            self._running.append(sequence)
            if plan:
                targets = sequence.slots[plan.targets]
                self.runner.move(pool, plan.sources, targets, plan.origins, plan.targets)
                sequence.adopt(Repair(plan, self._options))
        finally:
            pool.slots.release(originals)
        if not len(sequence.pending):  # text to warm that is all cached
            self._retire(sequence)
        return sequence

    def _advance(self, sequence: Sequence, count: int, output: Output) -> None:
        sequence.advance(count, output)
        if len(sequence.pending):
            return
        request, reply = sequence.request, sequence.request.reply
        piece = None
        if reply and output.logits is not None:
            piece = reply.extend(output.logits, sequence.tokens)
            request.pieces.append(piece)
        prompt_ends, sequence.prompt_is_read = not sequence.prompt_is_read, True
        if prompt_ends:
            request.spans = sequence.spans()
            if request.counted and request.uses_cache:
                self.cache.count(request)
        goes_on = reply is not None and not reply.finish_reason
        if prompt_ends or not goes_on:
            self._store(sequence)
        if piece and goes_on:
            sequence.append(piece.token, self.cache.take(1))
        else:
            self._retire(sequence)

    def _store(self, sequence: Sequence) -> None:
        if sequence.request.uses_cache:
            sequence.request.chunks_stored += self.cache.store(sequence.reading())

    def _retire(self, sequence: Sequence, error: BaseException | None = None) -> None:
        self._running.remove(sequence)
        self.cache.pool.slots.release(sequence.slots)
        sequence.request.error = error
        sequence.request.over = True
