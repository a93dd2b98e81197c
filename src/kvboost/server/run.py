"""Streams a job's completions, in the same way for every protocol."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvboost.api import TokenDelta
from kvboost.api.serving import ServedStream
from kvboost.results import DeltaKind, GenerationResult, Logprob, ReplyDelta


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    moved: int
    kept: int  # prompt tokens that are evicted last, because the request asked for it
    generated: int
    reasoning: int  # of the generated tokens
    exact: bool


class Choice:
    """One completion of a job."""

    def __init__(self, index: int, stream: ServedStream, prefill_only: bool) -> None:
        self.index, self.stream = index, stream
        self._prefill_only = prefill_only
        self.deltas: list[TokenDelta] = []
        self.calls_started = 0
        self.reasoning_tokens = 0  # up to and including the last token of reasoning

    @property
    def prompt(self) -> list[int]:
        return list(self.stream.prompt.token_ids.tolist())

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        return self.stream.prompt.logprobs

    @property
    def result(self) -> GenerationResult:
        return self.stream.result

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas)

    @property
    def finish_reason(self) -> str:
        """The result's reason, or "tool_calls" if the model stopped after making some."""
        reason = self.result.finish_reason
        return "tool_calls" if reason == "stop" and self.result.tool_calls else reason

    def whole_parts(self) -> list[ReplyDelta]:
        """Return the finished reply as its reasoning, its content and each of its calls."""
        if not self.deltas:
            return []
        result = self.result
        texts = {DeltaKind.REASONING: result.reasoning, DeltaKind.CONTENT: result.content}
        parts = [ReplyDelta(kind, text) for kind, text in texts.items() if text]
        return parts + [ReplyDelta(DeltaKind.CALL_END, call=call) for call in result.tool_calls]

    async def advance(self) -> "Step":
        delta = await self.stream.next_piece()
        if self._prefill_only:
            return Step(self, await self.stream.next_piece())
        if delta:
            self.deltas.append(delta)
            kinds = [part.kind for part in delta.parts]
            self.calls_started += kinds.count(DeltaKind.CALL_START)
            if DeltaKind.REASONING in kinds:
                self.reasoning_tokens = len(self.deltas)
        return Step(self, delta)


class Step(NamedTuple):
    """One choice's next token."""

    choice: Choice
    delta: TokenDelta | None  # None ends the choice


class Run:
    """A job's choices, `n` for each prompt. Iterating yields a token of each in turn.

    `ended` is called with each choice's result.
    """

    def __init__(
        self,
        choices: Sequence[Choice],
        n: int,
        ended: Callable[[GenerationResult], None],
        model: str,
    ) -> None:
        self.model = model  # the name of the model, or of the adapter
        self.choices, self._n, self._ended = choices, n, ended

    async def __aiter__(self) -> AsyncIterator[Step]:
        running = list(self.choices)
        while running:
            for step in (steps := [await choice.advance() for choice in running]):
                if not step.delta:
                    self._ended(step.choice.result)
                yield step
            running = [step.choice for step in steps if step.delta]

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
            generated=sum(len(choice.deltas) for choice in self.choices),
            reasoning=sum(choice.reasoning_tokens for choice in self.choices),
            exact=all(prompt.exact for prompt in prompts),
        )
