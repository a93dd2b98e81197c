"""Who runs: waiting requests start when there is room, and replies pause when there is none."""

import time
from collections.abc import Callable

import numpy as np

from kvboost.cache.index import ComputedKV, Prefix
from kvboost.cache.manager import KVCacheManager
from kvboost.engine import policy
from kvboost.engine.labels import Labels
from kvboost.engine.prefetch import Loader
from kvboost.engine.request import Request
from kvboost.engine.running import Running
from kvboost.engine.sequence import Sequence
from kvboost.model import ModelRunner
from kvboost.options import Options
from kvboost.reuse import MovePlan, Repair, plan_moves

LOOK_AHEAD = 64  # waiting requests that a later one may overtake
NAP = 0.002  # seconds


class Admission:
    def __init__(
        self,
        runner: ModelRunner,
        cache: KVCacheManager,
        running: Running,
        options: Options,
        spelling: Callable[[int], str],
    ) -> None:
        self._runner, self._cache, self._running = runner, cache, running
        self._options, self._spelling = options, spelling
        self.waiting: list[Request] = []
        self.loader = Loader(cache)

    def grow(self) -> None:
        """Give each reply a slot for its newest token. Where there is none, the youngest pauses."""
        for sequence in [each for each in self._running if not len(each.pending)]:
            request = sequence.request
            if request.awaits_token or sequence not in self._running:
                continue
            if request.reach_at(len(sequence.tokens) + 1) != request.rope_length:
                self._pause(sequence)
            while sequence in self._running and not self._running.leave_a_slot():
                self._pause(next(each for each in reversed(self._running) if each.prompt_is_read))
            if sequence in self._running and (reply := sequence.request.reply):
                sequence.append(reply.tokens[-1:], self._running.take(sequence.request, 1))

    def admit(self, budget: int) -> None:
        """Start waiting requests, oldest first, while the step has rows and the pool has room."""
        if self._gathers():
            return
        running = self._running
        passed_over, blocked = 0, None  # the first that has no room
        for request in list(self.waiting):
            self.loader.look_ahead(self.waiting)
            if passed_over > LOOK_AHEAD or not policy.has_rows(running.wanted(), 1, budget):
                return
            if request.awaits_token:
                continue
            request.catch_up()  # it may have been fed since it paused
            behind = blocked and not policy.may_overtake(
                blocked.overtaken, request.prompt, running.texts_for(request)
            )
            if behind or (self.loader.awaits(request) and not self.loader.has_arrived(request)):
                passed_over += 1
                continue
            prefix = self._cache.prefix(request)
            if not request.loaded and running.leave_room(request, prefix.slots, len(prefix)):
                self.loader.promote(running.in_use)
                prefix = self._cache.prefix(request)
            rows, reusable = len(request.prompt) - len(prefix), request.prompt[: request.reusable]
            waits = policy.should_wait(reusable, len(prefix), running.being_read_for(request))
            if waits or not policy.has_rows(running.wanted(), rows, budget):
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
                self.dismiss(request, running.crowded_out(request))

    def _gathers(self) -> bool:
        """An idle engine may wait a little for more requests."""
        if self._running or not self.waiting:
            return False
        left = self.waiting[0].arrived + self._options.batch_window_ms / 1000 - time.perf_counter()
        if left > 0:
            time.sleep(min(left, NAP))
        return left > 0

    def _pause(self, sequence: Sequence) -> None:
        self._running.set_aside(sequence)
        sequence.request.pause()
        self.waiting.insert(0, sequence.request)
        self._cache.tally["pauses"] += 1

    def dismiss(self, request: Request, error: BaseException | None = None) -> None:
        self.waiting.remove(request)
        request.end(error)

    def _plan(self, request: Request, prefix: Prefix) -> MovePlan | None:
        plan = plan_moves(self._cache.matches(request, prefix), len(prefix), len(request.prompt))
        # Originals and copies stand in the pool together while the text moves.
        if not plan or not self._running.leave_room(
            request, np.append(prefix.slots, plan.sources), len(prefix)
        ):
            return None
        return plan

    def _start(self, request: Request, prefix: Prefix) -> None:
        pool, needed = self._cache.pool, len(request.prompt) - len(prefix)
        plan = self._plan(request, prefix)
        options = request.repair or self._options
        corrects = not self._runner.prefills_in_one_step  # which would cost another pass
        repair = Repair(plan, request.prompt, options, self._spelling, corrects) if plan else None
        if not request.dry:
            self._cache.index.touch(prefix.chunks, plan.pieces if plan else ())
        request.quantized |= bool(pool.loss[prefix.slots].any())
        # Text to warm may be all cached. A dry request needs only its trial, and may not evict.
        has_trial = repair and repair.scorer and needed <= pool.slots.free
        if not needed or (request.dry and not has_trial):
            self._settle(request, prefix, repair)
        else:
            self._launch(request, prefix, repair)

    def _settle(self, request: Request, prefix: Prefix, repair: Repair | None) -> None:
        """End one that needs no rows."""
        request.spans = Labels(len(request.prompt), prefix, repair).spans()
        request.unlocated_repairs = repair.budget - len(repair.certain()) if repair else 0
        reading = ComputedKV(
            request.namespace,
            request.prompt,
            prefix.slots,
            prefix.exact,
            prefix.copied,
            offset=request.offset,
        )
        self.dismiss(request, self._running.store(request, reading))

    def _launch(self, request: Request, prefix: Prefix, repair: Repair | None) -> None:
        """Give it slots, and move its text into them."""
        pool, plan = self._cache.pool, repair.plan if repair else None
        # Making room evicts chunks, perhaps the very ones that were matched.
        originals = np.unique(plan.sources) if plan else prefix.slots[:0]
        pool.slots.share(originals)
        pool.slots.share(prefix.slots)
        carry = self._runner.resume(pool, prefix.slots)
        fresh = self._running.take(
            request, len(request.prompt) - len(prefix), prefix.slots, originals
        )
        sequence = Sequence(request, prefix, fresh, repair, carry)
        self._running.snapshots.plan(sequence)
        self._running.append(sequence)
        self.waiting.remove(request)
        if plan:
            with self._running.failing([sequence]):
                mover = self._runner.mover(pool, request.rope_length)
                targets = sequence.slots[plan.targets]
                mover.move(plan.sources, targets, plan.origins, plan.targets)
                sequence.correct(mover)
        pool.slots.release(originals)
