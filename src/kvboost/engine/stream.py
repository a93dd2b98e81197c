"""A reply as it comes."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Self

from kvboost.decode import Piece
from kvboost.results import GenerationResult


class Stream:
    """Pieces of text. Leaving a loop over it cancels the request; once it ends, see `result`."""

    def __init__(
        self, pieces: Generator[Piece, None, None], result: Callable[[], GenerationResult]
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
