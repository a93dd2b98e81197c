"""The only way into the engine core, for threads, coroutines, the server and the drop-in.

A blocking caller runs steps itself, for everyone, until its own output is ready. A dedicated
thread would start a second OpenMP team, and two teams slow each other down. Coroutines cannot
block, so one engine thread steps for all of them, and exists only while it is needed. Healing and
live audits step from a third thread, while the engine is otherwise idle.
"""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from kvboost.cache.index import Namespace
from kvboost.cache.store.tiered import PRIVATE
from kvboost.engine.background import BackgroundTasks, python_is_exiting
from kvboost.engine.core import EngineCore
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.outputs import TokenDelta
from kvboost.engine.request import Request, adapter_prefix
from kvboost.engine.sequence import Sequence
from kvboost.engine.step_lock import StepLock
from kvboost.errors import ClosedError
from kvboost.model import Adapter, ModelRunner
from kvboost.options import Options

IDLE_WAITS, IDLE_WAIT_SECONDS = 50, 0.1  # after which the engine thread ends
FIRST_TOKEN_PAUSE = 0.003  # seconds to send a first token, before a step takes the GIL and cores

OnToken = Callable[[int], object]


class EngineClient:
    """Submits and aborts sequences, and hands out their outputs. Any thread may call it."""

    def __init__(self, inputs: InputProcessor, core: EngineCore, options: Options) -> None:
        self.options, self._inputs = options, inputs
        self._core: EngineCore | None = core
        self._lock = StepLock()
        self._background = BackgroundTasks(options, self)
        self._engine_thread = _EngineThread(self)

    @property
    def core(self) -> EngineCore:
        if (core := self._core) is None:
            raise _closed()
        return core

    @property
    def inputs(self) -> InputProcessor:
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
        sequence.output.on_change = on_change
        self._engine_thread.submit(sequence)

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
        """Abort those of the sequences that still run, and resume the work of idle time."""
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
        with self._lock.held():
            self._background.reset()
            self._inputs.adapters = {}
            core, self._core = self._core, None
        if core:
            core.close()

    def _wait_for(self, queue: Sized, sequence: Sequence) -> bool:
        """Step until `queue` has an item or the sequence is done, and return whether it has one."""
        self._lock.step_until(lambda: queue or sequence.is_done, lambda: self.core.step())
        if sequence.output.error:
            raise sequence.output.error
        return bool(queue)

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


class _EngineThread:
    """The background thread that steps the engine for async requests."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._changed, self._is_running = threading.Condition(), False
        self.sequences: set[Sequence] = set()
        self.fatal_error: BaseException | None = None

    def submit(self, sequence: Sequence) -> None:
        with self._changed:
            if self.fatal_error:
                raise self._death_error()
            scheduler = self._client.core.scheduler  # raises if the engine is closed
            if not self._is_running:
                threading.Thread(target=self._run, name="kvboost-engine", daemon=False).start()
                self._is_running = True
            scheduler.add([sequence])
            self.sequences.add(sequence)
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                self._step()
        except BaseException as error:
            with self._changed:
                self.fatal_error = error
            self._fail_all(self._death_error())

    def _wait_for_work(self) -> bool:
        with self._changed:
            done = [sequence for sequence in self.sequences if sequence.is_done]
            self.sequences.difference_update(done)
            self._client.release(done)
            for _ in range(IDLE_WAITS):
                if self.sequences or python_is_exiting():
                    break
                self._changed.wait(IDLE_WAIT_SECONDS)
            self._is_running = bool(self.sequences) and not python_is_exiting()
            return self._is_running

    def _step(self) -> None:
        with self._changed:
            prefilling = [x for x in self.sequences if not x.output.is_prefilled]
        try:
            self._client.step()
        except Exception as error:  # the scheduler has started over, or the engine is closed
            self._fail_all(error)
        if any(sequence.output.is_prefilled for sequence in prefilling):
            time.sleep(FIRST_TOKEN_PAUSE)

    def _fail_all(self, error: BaseException) -> None:
        with self._changed:
            for sequence in [sequence for sequence in self.sequences if not sequence.is_done]:
                self._client.abort(sequence)
                sequence.output.fail(error)

    def _death_error(self) -> ClosedError:
        return ClosedError(f"the engine thread has died of {type(self.fatal_error).__name__}")


def _closed() -> ClosedError:
    return ClosedError("the engine is closed; make a new one")
