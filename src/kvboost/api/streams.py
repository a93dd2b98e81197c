"""A reply as it comes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from functools import partial
from typing import Self

from kvboost.engine.outputs import TokenDelta
from kvboost.engine.request import Request
from kvboost.errors import ClosedError
from kvboost.results import GenerationResult


class Stream:
    """Pieces of text. Leaving a loop over it cancels the request; once it ends, see `result`."""

    def __init__(
        self, pieces: Generator[TokenDelta, None, None], result: Callable[[], GenerationResult]
    ) -> None:
        self._pieces = pieces
        self._result = result

    @property
    def result(self) -> GenerationResult:
        return self._result()

    def __iter__(self) -> Iterator[str]:
        with self:
            yield from iter(partial(next, self, ""), "")

    def __next__(self) -> str:
        while not (text := next(self._pieces).text):
            pass
        return text

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """As `Stream`, for `async for`. The request starts when it is first waited on."""

    def __init__(
        self,
        request: Request,
        entered: float,
        submit: Callable[[Request], None],
        on_token: Callable[[int], object] | None,
    ) -> None:
        self.request, self._entered = request, entered
        self._submit, self._on_token = submit, on_token
        self._changed = asyncio.Event()

    @property
    def result(self) -> GenerationResult:
        return self.request.result(self._entered)

    async def __aiter__(self) -> AsyncIterator[str]:
        async with self:
            while piece := await self.next_piece():
                if piece.text:
                    yield piece.text

    def start(self) -> None:
        if self.request.notify or self.request.cancelled:
            return
        loop = asyncio.get_running_loop()

        def notify() -> None:
            try:
                loop.call_soon_threadsafe(self._changed.set)
            except RuntimeError:  # the event loop is closed
                self.close()

        self.request.notify = notify
        self._submit(self.request)

    async def next_piece(self) -> TokenDelta | None:
        """None at the end."""
        request = self.request
        self.start()
        while not (request.pieces or request.over or request.cancelled):
            await self._changed.wait()
            self._changed.clear()
        if isinstance(request.error, Exception):
            raise request.error
        if request.error:  # another thread's exit, which must not end the event loop
            raise ClosedError(f"the inference thread met {type(request.error).__name__}")
        piece = request.pieces.popleft() if request.pieces else None
        if piece and self._on_token:
            self._on_token(piece.token)
        return piece

    def close(self) -> None:
        self.request.cancelled = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
