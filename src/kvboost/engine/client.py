"""Drives the loop for the threads that wait on requests."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvboost.cache.index import Namespace
from kvboost.cache.store.tiered import PRIVATE
from kvboost.engine.background import IdleWork, exiting
from kvboost.engine.core import EngineCore
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.outputs import TokenDelta
from kvboost.engine.pump import Pump
from kvboost.engine.request import Request, adapter_prefix
from kvboost.engine.step_lock import StepLock
from kvboost.errors import ClosedError
from kvboost.model import Adapter, ModelRunner
from kvboost.options import Options

OnToken = Callable[[int], object]


class EngineClient:
    def __init__(self, inputs: InputProcessor, loop: EngineCore, options: Options) -> None:
        self.options, self._inputs = options, inputs
        self._open_loop: EngineCore | None = loop
        self._turns = StepLock()
        self._idle = IdleWork(options, inputs.reply, self._run_in_background)
        self._pump = Pump(self._step_once, self._idle.after)

    @property
    def loop(self) -> EngineCore:
        if (loop := self._open_loop) is None:
            raise _closed()
        return loop

    @property
    def inputs(self) -> InputProcessor:
        if self._open_loop is None:
            raise _closed()
        return self._inputs

    @property
    def runner(self) -> ModelRunner:
        return self.loop.runner

    @property
    def adapters(self) -> tuple[str, ...]:
        return tuple(self._inputs.adapters)

    @property
    def is_alive(self) -> bool:
        loop = self._open_loop
        return not self._pump.death and (not loop or loop.runner.is_alive)

    def finish(self, requests: Sequence[Request]) -> None:
        deque(self.follow(requests), maxlen=0)

    def follow(
        self, requests: Sequence[Request], on_token: OnToken | None = None
    ) -> Generator[TokenDelta, None, None]:
        """Submit the requests and give out their pieces. However it is left, none runs on."""
        try:
            self.loop.arriving.extend(requests)
            for request in requests:
                while piece := self.next_piece(request):
                    if on_token:
                        on_token(piece.token)
                    yield piece
        finally:
            self.leave(requests)

    def next_piece(self, request: Request) -> TokenDelta | None:
        self._turns.step_until(lambda: request.pieces or request.over, lambda: self.loop.step())
        if request.error:
            raise request.error
        return request.pieces.popleft() if request.pieces else None

    def leave(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.cancelled = True
        for request in requests:
            self._idle.after(request)

    def submit(self, request: Request) -> None:
        """For a caller that does not wait in a thread, and hears of it through `notify`."""
        self._pump.follow(request, self.loop.arriving.append)

    @contextmanager
    def alone(self) -> Iterator[EngineCore]:
        with self._turns.between_steps():
            self.loop.tidy()
            yield self.loop

    @contextmanager
    def private_namespace(self) -> Iterator[Namespace]:
        """For experiments. No request can name it, and it is emptied afterwards."""
        namespace = PRIVATE + os.urandom(16)
        try:
            yield namespace
        finally:
            with self.alone() as loop:
                loop.cache.clear(namespace)

    def set_adapter(self, name: str, adapter: Adapter | None) -> None:
        """Requests that have the old one finish with it. Its KV leaves the pool."""
        with self.alone() as loop:
            adapters = dict(self._inputs.adapters)
            old = adapters.pop(name, None)
            if adapter:
                adapters[name] = adapter
            self._inputs.adapters = adapters
            if old and all(old.identity != each.identity for each in adapters.values()):
                loop.cache.clear(adapter_prefix(old))

    def seconds_to_read(self, tokens: int) -> float:
        """At the speed measured so far; 0 before any prompt has been read."""
        return self.loop.cache.tiers.computing.of(tokens) or 0

    def stats(self) -> dict[str, Any]:
        with self.alone() as loop:
            return loop.stats() | self._idle.stats()

    def reset(self) -> None:
        with self.alone() as loop:
            self._idle.reset()
            loop.reset()

    def flush(self) -> None:
        self.loop.cache.tiers.flush()

    def close(self) -> None:
        with self._turns.between_steps():
            self._idle.reset()
            self._inputs.adapters = {}
            loop, self._open_loop = self._open_loop, None
        if loop:
            loop.cache.tiers.close()
            loop.runner.close()

    def _step_once(self) -> None:
        with self._turns.between_steps():
            self.loop.step()

    def _run_in_background(self, request: Request, wanted: Callable[[], bool]) -> None:
        with self.alone() as loop:
            if not wanted():  # the cache was reset meanwhile
                return
            loop.arriving.append(request)
        self._turns.step_until(lambda: request.over or exiting(), lambda: self.loop.step())


def _closed() -> ClosedError:
    return ClosedError("the engine is closed; make a new one")
