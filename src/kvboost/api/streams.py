"""Streams of generated text, for threads and for coroutines."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from functools import partial
from typing import Self

from kvboost.engine.client import EngineClient, OnToken
from kvboost.engine.outputs import TokenDelta
from kvboost.engine.sequence import Sequence
from kvboost.errors import ClosedError
from kvboost.results import GenerationResult, ReplyDelta


class Stream:
    """An iterator over pieces of text, whose `result` is available once it ends.

    The request starts at the first `next`. Leaving a loop over the stream aborts it.
    """

    def __init__(
        self, deltas: Generator[TokenDelta, None, None], result: Callable[[], GenerationResult]
    ) -> None:
        self._deltas, self._result = deltas, result

    @property
    def result(self) -> GenerationResult:
        return self._result()

    def __iter__(self) -> Iterator[str]:
        with self:
            yield from iter(partial(next, self, ""), "")

    def __next__(self) -> str:
        while not (text := next(self._deltas).text):
            pass
        return text

    def parts(self) -> Iterator[ReplyDelta]:
        """Iterate over the reply's content, reasoning and tool calls, in place of its text."""
        with self:
            for delta in self._deltas:
                yield from delta.parts

    def close(self) -> None:
        """Abort the request, if it is still running."""
        self._deltas.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """A `Stream` for `async for`. The request starts when it is first awaited."""

    def __init__(
        self,
        client: EngineClient,
        sequence: Sequence,
        entered: float,
        on_token: OnToken | None = None,
    ) -> None:
        self._client, self._sequence = client, sequence
        self._entered, self._on_token = entered, on_token
        self._changed = asyncio.Event()
        self._started = self._closed = False

    @property
    def result(self) -> GenerationResult:
        return self._sequence.output.result(self._entered)

    async def __aiter__(self) -> AsyncIterator[str]:
        async with self:
            while delta := await self.next_piece():
                if delta.text:
                    yield delta.text

    async def parts(self) -> AsyncIterator[ReplyDelta]:
        """Iterate over the reply's content, reasoning and tool calls, in place of its text."""
        async with self:
            while delta := await self.next_piece():
                for part in delta.parts:
                    yield part

    def start(self) -> None:
        """Submit the request, unless that has been done or the stream is closed."""
        if self._started or self._closed:
            return
        loop, self._started = asyncio.get_running_loop(), True

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(self._changed.set)
            except RuntimeError:  # the event loop is closed
                self.close()

        self._client.submit_async(self._sequence, wake)

    async def next_piece(self) -> TokenDelta | None:
        """Wait for the next token and its text. Returns None at the end."""
        sequence, output = self._sequence, self._sequence.output
        self.start()
        while not (output.deltas or sequence.is_done or self._closed):
            await self._changed.wait()
            self._changed.clear()
        if isinstance(output.error, Exception):
            raise output.error
        if output.error:  # such as another thread's `SystemExit`, which must not end the event loop
            raise ClosedError(f"the engine thread raised {type(output.error).__name__}")
        delta = output.deltas.popleft() if output.deltas else None
        if delta and self._on_token:
            self._on_token(delta.token)
        return delta

    def close(self) -> None:
        """Abort the request, if it is still running."""
        if self._started and not self._closed:
            self._client.abort(self._sequence)
        self._closed = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
