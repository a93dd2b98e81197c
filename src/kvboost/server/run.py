"""Streams a job's completions, in the same way for every protocol."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvboost.api import TokenDelta
from kvboost.api.serving import ServedStream
from kvboost.chat.tools import Call, ToolCallParser
from kvboost.results import GenerationResult, Logprob


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    moved: int
    kept: int  # prompt tokens that are evicted last, because the request asked for it
    generated: int
    exact: bool


class Choice:
    """One completion of a job. Its tool `calls` are known once it has ended."""

    def __init__(
        self,
        index: int,
        stream: ServedStream,
        reader: ToolCallParser,
        most_calls: int | None,
        prefill_only: bool,
    ) -> None:
        self.index, self.stream, self.text = index, stream, ""
        self._prefill_only = prefill_only
        self.calls: list[Call] = []
        self.pieces: list[TokenDelta] = []
        self._reader, self._most_calls = reader, most_calls

    @property
    def prompt(self) -> list[int]:
        return list(self.stream.prompt.token_ids.tolist())

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        return self.stream.prompt.logprobs

    @property
    def result(self) -> GenerationResult:
        return self.stream.result

    async def advance(self) -> "Step":
        piece = await self.stream.next_piece()
        if self._prefill_only:
            return Step(self, await self.stream.next_piece(), "")
        if piece:
            self.pieces.append(piece)
            text = self._reader.add(piece.text)
        else:
            text, calls = self._reader.finish()
            self.calls = calls[: self._most_calls]
        self.text += text
        return Step(self, piece, text)


class Step(NamedTuple):
    choice: Choice
    piece: TokenDelta | None  # None ends the choice
    text: str  # without any text that belongs to a tool call


class Run:
    def __init__(
        self,
        choices: Sequence[Choice],
        n: int,
        ended: Callable[[GenerationResult], None],
        model: str,
    ) -> None:
        self.model = model  # the name of the model, or of the adapter
        self.choices, self._n, self._ended = choices, n, ended
        self._steps: list[Step] = []

    async def begin(self) -> None:
        """Wait for the first tokens, so that reuse is known and errors keep their HTTP status."""
        for choice in self.choices:
            choice.stream.start()
        self._steps = [await choice.advance() for choice in self.choices]

    async def __aiter__(self) -> AsyncIterator[Step]:
        while self._steps:
            for step in self._steps:
                if not step.piece:
                    self._ended(step.choice.result)
                yield step
            self._steps = [await step.choice.advance() for step in self._steps if step.piece]

    async def finish(self) -> None:
        async for _ in self:
            pass

    @property
    def usage(self) -> Usage:
        """The token counts so far. A prompt counts once, however many completions it has."""
        prompts = [choice.stream.prompt for choice in self.choices]
        distinct = prompts[:: self._n]
        return Usage(
            prompt=sum(len(prompt.token_ids) for prompt in distinct),
            cached=sum(prompt.cached_tokens for prompt in distinct),
            moved=sum(prompt.moved_tokens for prompt in distinct),
            kept=sum(prompt.kept_tokens for prompt in distinct),
            generated=sum(len(choice.pieces) for choice in self.choices),
            exact=all(prompt.exact for prompt in prompts),
        )
