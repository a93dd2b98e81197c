"""A job's replies, as they come."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvboost.api import AsyncStream
from kvboost.chat.tools import Call, CallReader
from kvboost.engine.outputs import TokenDelta
from kvboost.results import GenerationResult, Logprob, TokenKind


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    moved: int
    kept: int  # of the prompt, because the request asked for it
    generated: int
    exact: bool


class Choice:
    """One reply. `calls` are known once it has ended."""

    def __init__(
        self,
        index: int,
        stream: AsyncStream,
        reader: CallReader,
        most_calls: int | None,
        mute: bool,
    ) -> None:
        self.index, self.stream, self.text = index, stream, ""
        self._mute = mute
        self.calls: list[Call] = []
        self.pieces: list[TokenDelta] = []
        self._reader, self._most_calls = reader, most_calls

    @property
    def prompt(self) -> list[int]:
        return list(self.stream.request.asked.tolist())

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        reply = self.stream.request.reply
        return reply.prompt_logprobs if reply else []

    @property
    def result(self) -> GenerationResult:
        return self.stream.result

    async def advance(self) -> "Step":
        piece = await self.stream.next_piece()
        if self._mute:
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
    text: str  # that is not part of a call


class Run:
    def __init__(
        self,
        choices: Sequence[Choice],
        n: int,
        ended: Callable[[GenerationResult], None],
        model: str,
    ) -> None:
        self.model = model  # or the adapter, by its name
        self.choices, self._n, self._ended = choices, n, ended
        self._steps: list[Step] = []

    async def begin(self) -> None:
        """Wait for the first tokens, so that reuse is known and a refusal still has a status."""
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
        """So far. A prompt counts once, however many replies it has."""
        requests = [choice.stream.request for choice in self.choices]
        firsts = requests[:: self._n]
        moved = sum(each.count(TokenKind.MOVED) for each in firsts)
        return Usage(
            prompt=sum(len(each.asked) for each in firsts),
            cached=sum(each.count(TokenKind.EXACT) for each in firsts) + moved,
            moved=moved,
            kept=sum(
                each.reply.generation.keep_tokens for each in firsts if each.reply and each.stores
            ),
            generated=sum(len(choice.pieces) for choice in self.choices),
            exact=all(each.is_exact for each in requests),
        )
