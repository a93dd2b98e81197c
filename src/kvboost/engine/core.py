"""The step loop. Reading, repair and decoding differ only in the rows that they ask for."""

import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from kvboost.cache.manager import KVCacheManager
from kvboost.engine import policy
from kvboost.engine.outputs import Reply
from kvboost.engine.request import Request
from kvboost.engine.running import Running
from kvboost.engine.scheduler import Admission
from kvboost.engine.sequence import Sequence
from kvboost.engine.snapshots import Snapshotter
from kvboost.engine.speculation.speculator import Drafter, Guesses, Speculator
from kvboost.kernels.devices import computing
from kvboost.model import ModelRunner, RowsOutput
from kvboost.options import Options, Speculation

BACKGROUND_ROWS = 64  # in a step, which is how long a real request may have to wait
READING_ROWS = 32  # in a step, for it to show what reading a prompt costs


class EngineCore:
    """Any thread may append to `arriving`; all else is for one thread at a time."""

    def __init__(
        self,
        runner: ModelRunner,
        cache: KVCacheManager,
        options: Options,
        spelling: Callable[[int], str],
        message_ends: Collection[int],
        drafter: Drafter | None,
    ) -> None:
        self.runner, self.cache = runner, cache
        self.arriving: deque[Request] = deque()
        looks_up = options.speculation in (Speculation.AUTO, Speculation.LOOKUP)
        self.speculator = Speculator(cache, looks_up and runner.batches_sequences, drafter)
        self._tile = options.max_step_tokens
        self._rows = max(self._tile, runner.prefills_in_one_step * runner.context_length)
        self._running = Running(cache, Snapshotter(runner, cache, options.chunk_size, message_ends))
        self._admission = Admission(runner, cache, self._running, options, spelling)

    def step(self) -> None:
        """Run one forward pass."""
        try:
            with computing(self.runner.device):
                self._step()
        except BaseException as error:
            # Not the model's failure nor a request's, so the books may be torn: trust none of them.
            for sequence in self._running:
                sequence.request.end(error)
            self._running.clear()
            self.cache.start_over()
            raise

    def _step(self) -> None:
        self.tidy()
        self._admission.grow()
        self._admission.admit(self._rows)
        shares = policy.share_rows(self._running.wanted(), self._budget())
        work = {each: count for each, count in zip(self._running, shares, strict=True) if count}
        if work:
            self._run(work)
        else:
            self._admission.loader.wait()

    def tidy(self) -> None:
        """Take in new requests, and let go of those whose callers left."""
        self.cache.tidy()
        while self.arriving:
            self._admission.waiting.append(request := self.arriving.popleft())
            request.scaling = self.runner.scaling
        live = [each for each in self._requests() if not each.cancelled]
        if not all(each.background for each in live):
            self.drop_background()
        else:
            self._drop_cancelled()

    def stats(self) -> dict[str, Any]:
        load = {
            "running_requests": len(self._running),
            "waiting_requests": len(self._admission.waiting),
        }
        return self.cache.stats() | load

    def reset(self) -> None:
        """Empty the cache. Requests go on, except those in the background."""
        self.drop_background()
        self._admission.loader.drop()
        self.cache.reset()
        if self.speculator.drafter:
            self.speculator.drafter.reset()

    def drop_background(self) -> None:
        for request in self._requests():
            if request.background:
                request.cancelled = True
        self._drop_cancelled()

    def _drop_cancelled(self) -> None:
        for request in [each for each in self._admission.waiting if each.cancelled]:
            self._admission.dismiss(request)
        for sequence in [each for each in self._running if each.request.cancelled]:
            self._running.finish(sequence)

    def _requests(self) -> list[Request]:
        return self._admission.waiting + [sequence.request for sequence in self._running]

    def _budget(self) -> int:
        idle = any(sequence.request.background for sequence in self._running)
        return min(self._rows, BACKGROUND_ROWS) if idle else self._rows

    def _run(self, work: dict[Sequence, int]) -> None:
        guesses = self._guess(work)
        outputs = self._compute(work)
        for sequence, output in outputs.items():
            sequence.advance(work[sequence], output)
            self._running.snapshots.take_if_due(sequence, self._running.in_use)
            if sequence.request.dry and not sequence.choosing:
                sequence.request.spans = sequence.labels.spans()
                self._running.retire(sequence)
            elif not len(sequence.pending):
                self._conclude(sequence, output, guesses.get(sequence))
            else:
                with self._running.failing([sequence]):
                    sequence.correct(
                        self.runner.mover(self.cache.pool, sequence.request.rope_length)
                    )

    def _guess(self, work: dict[Sequence, int]) -> dict[Sequence, Guesses]:
        """Adds the guesses' rows to `work`, as far as there are slots."""
        made = self.speculator.guess(work, self._tile)
        for sequence, guesses in made.items():
            self.cache.make_room(len(guesses.tokens), self._running.in_use)
            guesses.cut(self.cache.pool.slots.free)
            if count := len(guesses.tokens):
                sequence.guess(guesses.tokens, self._running.take(sequence.request, count))
                work[sequence] += count
        return made

    def _compute(self, work: dict[Sequence, int]) -> dict[Sequence, RowsOutput]:
        """If memory runs out, the cache gives up all it can, and each sequence tries alone."""
        outputs: dict[Sequence, RowsOutput] = {}
        with self._running.failing(work):
            try:
                return self._pass(work)
            except (MemoryError, RuntimeError) as error:
                if not _is_lack_of_memory(error):
                    raise
        if any(sequence.request.over for sequence in work):
            return {}
        self.cache.shrink(self.cache.pool.slots.total, self._running.in_use)
        for sequence, count in work.items():
            with self._running.failing([sequence]):
                outputs |= self._pass({sequence: count})
        return outputs

    def _pass(self, work: dict[Sequence, int]) -> dict[Sequence, RowsOutput]:
        pieces = [(each, rows) for each, count in work.items() for rows in each.rows(count)]
        batch, start = [rows for _, rows in pieces], time.perf_counter()
        outputs = self.runner.run(batch, self.cache.pool)
        count, seconds = sum(len(rows.tokens) for rows in batch), time.perf_counter() - start
        if not any(rows.early_exit for rows in batch):
            self.speculator.cost.add(count, seconds, len(batch))
            if count >= READING_ROWS:
                self.cache.tiers.computing.add(seconds, count)
        return {each: output for (each, _), output in zip(pieces, outputs, strict=True)}

    def _conclude(self, sequence: Sequence, output: RowsOutput, guesses: Guesses | None) -> None:
        """The sequence has no rows left: give it its next token, or let it go."""
        request, reply = sequence.request, sequence.request.reply
        prompt_ends, sequence.prompt_is_read = not sequence.prompt_is_read, True
        if prompt_ends and not request.spans:  # or else it has paused
            request.spans = sequence.labels.spans()
            if request.counted and request.uses_cache:
                self.cache.tally.add(request)
        if reply and output.logits is not None:
            with self._running.failing([sequence]):
                given = self._extend(sequence, reply, output.logits)
            if request.over:
                return
            self.cache.pool.slots.release(sequence.reject(sequence.guessed + 1 - len(given)))
            if guesses:
                self.speculator.learn(request, guesses, given)
        if not reply or reply.finish_reason:
            self._running.finish(sequence)
        elif prompt_ends:
            self._running.store(request, sequence.reading())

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


def _is_lack_of_memory(error: Exception) -> bool:
    """PyTorch's CPU allocator raises a plain `RuntimeError`."""
    is_known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_known or "allocate memory" in str(error)
