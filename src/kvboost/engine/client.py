"""The only way into the engine core, for threads, coroutines, the server and the drop-in.

A blocking caller runs steps itself, for everyone, until its own output is ready. A dedicated
thread would start a second OpenMP team, and two teams slow each other down. Coroutines cannot
block, so one engine thread steps for all of them, and exists only while it is needed. Healing and
live audits step from a third thread, while the engine is otherwise idle.
"""

import os
from collections.abc import Callable, Generator, Iterator, Sized
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from kvboost.cache.index import SHARED, Namespace
from kvboost.cache.store.tiered import PRIVATE
from kvboost.engine.background import BackgroundTasks
from kvboost.engine.core import EngineCore
from kvboost.engine.engine_thread import EngineThread
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.outputs import TokenDelta
from kvboost.engine.request import Request, adapter_prefix
from kvboost.engine.sequence import Sequence
from kvboost.engine.step_lock import StepLock
from kvboost.errors import ClosedError
from kvboost.model import Adapter, ModelRunner
from kvboost.options import Options
from kvboost.process import python_is_exiting

MAX_SUBMITTED = 512  # of a batch's sequences at a time

OnToken = Callable[[int], object]


class EngineClient:
    """Submits and aborts sequences, and hands out their outputs. Any thread may call it."""

    def __init__(self, inputs: InputProcessor, core: EngineCore, options: Options) -> None:
        self.options, self._inputs = options, inputs
        self._core: EngineCore | None = core
        self._lock = StepLock()
        self._background = BackgroundTasks(options, self)
        self._engine_thread = EngineThread(self)
        self._process = os.getpid()

    @property
    def core(self) -> EngineCore:
        self._refuse_fork()
        if (core := self._core) is None:
            raise _closed()
        return core

    @property
    def inputs(self) -> InputProcessor:
        self._refuse_fork()
        if self._core is None:
            raise _closed()
        return self._inputs

    @property
    def runner(self) -> ModelRunner:
        return self.core.runner

    @property
    def adapters(self) -> tuple[str, ...]:
        return tuple(self._inputs.adapters)

    @property
    def is_alive(self) -> bool:
        """False once the engine thread or a tensor-parallel worker has died."""
        core = self._core
        return not self._engine_thread.fatal_error and (not core or core.runner.is_alive)

    @property
    def busy_seconds(self) -> float:
        """For how long the engine thread has been in its present step."""
        return self._engine_thread.busy_seconds

    def run_in_order(self, sequences: list[Sequence]) -> Generator[Sequence, None, None]:
        """Run any number of sequences, and yield each in turn once it has ended."""
        try:
            self.submit(sequences[:MAX_SUBMITTED])
            for number, sequence in enumerate(sequences):
                while self._wait_for(deltas := sequence.output.deltas, sequence):
                    deltas.popleft()
                self.submit(sequences[number + MAX_SUBMITTED : number + MAX_SUBMITTED + 1])
                yield sequence
        finally:
            self.release(sequences)

    def run(self, sequences: list[Sequence], on_token: OnToken | None = None) -> None:
        """Run sequences to their end. If one fails, raise its error and abort the rest."""
        for _ in self.stream(sequences, on_token):
            pass

    def stream(
        self, sequences: list[Sequence], on_token: OnToken | None = None
    ) -> Generator[TokenDelta, None, None]:
        """Run sequences and yield the tokens of each in turn. Closing the generator aborts them."""
        try:
            self.submit(sequences)
            for sequence in sequences:
                deltas = sequence.output.deltas
                while self._wait_for(deltas, sequence):
                    if on_token:
                        on_token(deltas[0].token)
                    yield deltas.popleft()
        finally:
            self.release(sequences)

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue sequences for a blocking caller, which must `release` them when it is done."""
        self.core.scheduler.add(sequences)

    def submit_async(self, sequence: Sequence, on_change: Callable[[], object]) -> None:
        """Queue a sequence for the engine thread. `on_change` is called for each new output."""
        self._refuse_fork()
        sequence.output.on_change = on_change
        self._engine_thread.submit(sequence)

    def call_between_steps(self, function: Callable[[], Any]) -> Future[Any]:
        """Have the engine thread make a call. Such calls take turns with the steps."""
        self._refuse_fork()
        return self._engine_thread.call(function)

    def next_logits(self, sequence: Sequence) -> Tensor:  # [vocab]
        """Block until an externally sampled sequence has logits. `supply_token` comes next."""
        self._wait_for(sequence.output.unsampled_logits, sequence)
        return sequence.output.unsampled_logits.popleft()

    def supply_token(self, sequence: Sequence, token: int) -> None:
        self.core.scheduler.supply_token(sequence, token)

    def abort(self, sequence: Sequence) -> None:
        if core := self._core:
            core.scheduler.abort(sequence)

    def release(self, sequences: list[Sequence]) -> None:
        """Abort those of the sequences that still run, and resume the background tasks."""
        if os.getpid() != self._process:
            return
        for sequence in sequences:
            self.abort(sequence)
        for sequence in sequences:
            self._background.after(sequence)

    def step(self) -> None:
        with self._lock.held():
            self.core.step()

    @contextmanager
    def between_steps(self) -> Iterator[EngineCore]:
        """Yield the core for the caller's sole use, with all submissions and aborts applied."""
        self._refuse_fork()
        with self._lock.held():
            self.core.scheduler.process_inputs()
            yield self.core

    @contextmanager
    def private_namespace(self) -> Iterator[Namespace]:
        """Yield a namespace that no request can name, and empty it afterwards."""
        namespace = PRIVATE + os.urandom(16)
        try:
            yield namespace
        finally:
            with self.between_steps() as core:
                core.cache.drop_namespaces(namespace)

    def set_adapter(self, name: str, adapter: Adapter | None) -> None:
        """Add, replace or remove an adapter. Running requests finish with the one they have."""
        with self.between_steps() as core:
            adapters = dict(self._inputs.adapters)
            old = adapters.pop(name, None)
            if adapter:
                adapters[name] = adapter
            self._inputs.adapters = adapters
            if old and all(old.identity != other.identity for other in adapters.values()):
                core.cache.drop_namespaces(adapter_prefix(old))
                core.cache.drop_namespaces(SHARED + adapter_prefix(old))

    def prefill_seconds(self, tokens: int) -> float:
        """Estimate the time to prefill `tokens` tokens. It is 0 until a prefill has been timed."""
        return self.core.cache.tiers.prefill_cost.estimate(tokens) or 0

    def stats(self) -> dict[str, Any]:
        with self.between_steps() as core:
            return core.scheduler.stats() | self._background.stats()

    def reset(self) -> None:
        with self.between_steps() as core:
            self._background.reset()
            core.scheduler.reset()

    def flush(self) -> None:
        self.core.cache.tiers.flush()

    def close(self) -> None:
        if os.getpid() != self._process:  # the parent finishes the pending writes
            return
        with self._lock.held():
            self._background.reset()
            self._inputs.adapters = {}
            core, self._core = self._core, None
        if core:
            core.close()

    def _wait_for(self, queue: Sized, sequence: Sequence) -> bool:
        """Step until `queue` has an item or the sequence is done, and return whether it has one."""
        self._refuse_fork()
        self._lock.step_until(lambda: queue or sequence.is_done, lambda: self.core.step())
        if sequence.output.error:
            raise sequence.output.error
        return bool(queue)

    def _refuse_fork(self) -> None:
        """Fail in a forked child, which has the engine's locks but none of its threads."""
        if os.getpid() != self._process:
            raise ClosedError(
                "this engine belongs to the process that this one was forked from; make a new "
                "engine here, or call the parent's through `kvboost serve`"
            )

    # The `IdleEngine` protocol, for the background tasks.

    @property
    def num_heals(self) -> int:
        return len(core.scheduler.healer) if (core := self._core) else 0

    def heal(self) -> bool:
        with self.between_steps() as core:
            if not (sequence := core.scheduler.start_idle_heal()):
                return not self.num_heals
        self._step_in_background(sequence)
        return sequence.output.is_prefilled or bool(sequence.output.error)

    def run_in_background(self, request: Request, is_wanted: Callable[[], bool]) -> Sequence:
        sequence = self.inputs.for_request(request)
        with self.between_steps() as core:
            if not is_wanted():  # the cache has been reset
                return sequence
            core.scheduler.add([sequence])
        self._step_in_background(sequence)
        return sequence

    def _step_in_background(self, sequence: Sequence) -> None:
        self._lock.step_until(
            lambda: sequence.is_done or python_is_exiting(), lambda: self.core.step()
        )


def _closed() -> ClosedError:
    return ClosedError("the engine is closed; make a new one")
