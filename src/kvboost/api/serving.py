"""What a server needs from an engine beyond `KVBoost`. It is internal, and may change."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from kvboost.api.explain import explain
from kvboost.api.facade import KVBoost, client_of
from kvboost.api.streams import AsyncStream
from kvboost.arrays import Ints
from kvboost.cache.retention import Retention
from kvboost.chat.prompts import EncodedPrompt, PromptEncoder
from kvboost.engine.sequence import Sequence
from kvboost.options import Generation
from kvboost.reports import Explanation
from kvboost.results import Logprob, TokenKind

Result = TypeVar("Result")


@dataclass(frozen=True)
class WarmOptions:
    """The `pin`, `ttl`, `passage` and `shared` arguments of `KVBoost.warm`."""

    pin: bool
    ttl: float | None
    is_passage: bool
    is_shared: bool


@dataclass(frozen=True)
class PromptReport:
    """What is known of a request once its prompt has been prefilled."""

    token_ids: Ints
    cached_tokens: int
    moved_tokens: int
    kept_tokens: int  # that are evicted last, because the request asked for it
    exact: bool
    logprobs: list[Logprob]
    adapter: str | None


class ServedStream(AsyncStream):
    """An `AsyncStream` that reports on its prompt before its output has ended."""

    @property
    def prompt(self) -> PromptReport:
        request, output = self._sequence.request, self._sequence.output
        moved = output.count(TokenKind.MOVED)
        return PromptReport(
            token_ids=request.prompt,
            cached_tokens=output.count(TokenKind.EXACT) + moved,
            moved_tokens=moved,
            kept_tokens=request.generation.keep_tokens if request.writes_cache else 0,
            exact=output.is_exact,
            logprobs=output.prompt_logprobs,
            adapter=request.generation.adapter,
        )


class ServingEngine:
    """Takes prompts that a server has tokenized itself, and never blocks the event loop for a step.

    Cancelling one of its coroutines aborts the request.
    """

    def __init__(self, engine: KVBoost) -> None:
        self._client = client_of(engine)

    @property
    def is_alive(self) -> bool:
        return self._client.is_alive

    @property
    def busy_seconds(self) -> float:
        return self._client.busy_seconds

    @property
    def encoder(self) -> PromptEncoder:
        return self._client.inputs.encoder

    def token_bytes(self, token: int) -> bytes:
        return self._client.inputs.grammars.token_bytes(token)

    def prefill_seconds(self, tokens: int) -> float:
        return self._client.prefill_seconds(tokens)

    def streams(
        self, prompt: EncodedPrompt, generation: Generation, count: int, owner: str, entered: float
    ) -> list[ServedStream]:
        """Validate a request, which may compile a grammar, and return `count` unstarted streams.

        Each stream after the first has the next seed, if there is one.
        """
        # HTTP clients ask for more tokens than they expect, so a lack of room is only "length".
        inputs, seed = self._client.inputs, generation.seed
        sequences = [inputs.for_generation(prompt, generation, may_truncate=True, owner=owner)]
        for number in range(1, count):
            if seed is not None:
                generation = replace(generation, seed=(seed + number) % 2**64)
            request = replace(sequences[0].request, generation=generation)
            sequences.append(inputs.for_request(request))
        return [ServedStream(self._client, sequence, entered) for sequence in sequences]

    def warming(
        self, text: Ints, generation: Generation, options: WarmOptions, owner: str
    ) -> Callable[[], Awaitable[int]]:
        """Validate text to cache. Return the function that caches it and counts the new chunks."""
        retention = Retention.checked(options.pin, options.ttl)
        salt = None if options.is_shared else generation.cache_salt
        sequence = self._client.inputs.for_prefill(
            *(text, 0, retention, salt, generation.adapter),
            is_passage=options.is_passage,
            is_shared=options.is_shared,
            owner=owner,
        )

        async def warm() -> int:
            await self._run(sequence)
            return sequence.output.chunks_stored

        return warm

    async def dry_run(
        self, prompt: EncodedPrompt, generation: Generation, owner: str
    ) -> Callable[[], Explanation]:
        """Look a prompt up, and return the blocking function that explains what was found."""
        await self._run(sequence := self._client.inputs.for_dry_run(prompt, generation, owner))
        return partial(explain, self._client, sequence)

    async def between_steps(self, function: Callable[[], Result]) -> Result:
        """Run another model in the engine thread, taking turns with the steps."""
        result: Result = await asyncio.wrap_future(self._client.call_between_steps(function))
        return result

    async def _run(self, sequence: Sequence) -> None:
        async with AsyncStream(self._client, sequence, entered=0) as stream:
            await stream.next_piece()
