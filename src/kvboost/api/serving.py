"""What a server needs from an engine beyond `KVBoost`. It is internal, and may change."""

import asyncio
from dataclasses import dataclass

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
    def encoder(self) -> PromptEncoder:
        return self._client.inputs.encoder

    def token_bytes(self, token: int) -> bytes:
        return self._client.inputs.grammars.token_bytes(token)

    def prefill_seconds(self, tokens: int) -> float:
        return self._client.prefill_seconds(tokens)

    def stream(self, prompt: EncodedPrompt, generation: Generation, entered: float) -> ServedStream:
        """Validate a request, which may compile a grammar, and return its unstarted stream."""
        # HTTP clients ask for more tokens than they expect, so a lack of room is only "length".
        sequence = self._client.inputs.for_generation(prompt, generation, may_truncate=True)
        return ServedStream(self._client, sequence, entered)

    async def warm(
        self, text: Ints, generation: Generation, pin: object, ttl: object, is_passage: bool
    ) -> int:
        """Cache `text` under the salt and adapter of `generation`, and count the new chunks."""
        arguments = text, 0, Retention.checked(pin, ttl), generation.cache_salt, generation.adapter
        sequence = await asyncio.to_thread(
            self._client.inputs.for_prefill, *arguments, is_passage=is_passage
        )
        await self._run(sequence)
        return sequence.output.chunks_stored

    async def explain(self, prompt: Ints, generation: Generation) -> Explanation:
        sequence = await asyncio.to_thread(self._client.inputs.for_dry_run, prompt, generation)
        await self._run(sequence)
        return await asyncio.to_thread(explain, self._client, sequence)

    async def _run(self, sequence: Sequence) -> None:
        async with AsyncStream(self._client, sequence, entered=0) as stream:
            await stream.next_piece()
