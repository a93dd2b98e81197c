"""Runs the routes' jobs on the engine, within the queue's limit and without blocking."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvboost.api import KVBoost
from kvboost.api.serving import ServedStream, ServingEngine, WarmOptions
from kvboost.arrays import common_prefix
from kvboost.chat.conversation import Chat
from kvboost.chat.prompts import SLICE_CHARACTERS, EncodedPrompt, PromptEncoder
from kvboost.errors import ModelError, OptionError, PromptError
from kvboost.options import Generation
from kvboost.reports import Explanation
from kvboost.results import GenerationResult
from kvboost.server.access import Allowance, Caller
from kvboost.server.job import Job
from kvboost.server.metrics import Metrics
from kvboost.server.request_log import current_request
from kvboost.server.response_store import ResponseStore
from kvboost.server.run import Choice, Run
from kvboost.server.settings import MAX_OPEN_VALUES, Settings
from kvboost.server.wire import APIError, Json
from kvboost.server.workers import Workers

if TYPE_CHECKING:
    from kvboost.server.embedder import Embedder


class Service:
    """The state that all routes share. Routes pass a `build` function, which runs in a thread."""

    def __init__(
        self, engine: KVBoost, settings: Settings, embedder: "Embedder | None" = None
    ) -> None:
        self.engine, self.settings, self.embedder = engine, settings, embedder
        self.metrics, self.workers, self.responses = Metrics(), Workers(), ResponseStore()
        self._serving, self._queued = ServingEngine(engine), Counter[str]()  # sequences, by owner
        self._embedding_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)  # by owner
        self.body_values = Allowance(MAX_OPEN_VALUES)
        self.unloaded: set[str] = set()  # adapter names, which must not fall back to the base model
        self.special = frozenset(engine.tokenizer.all_special_ids)
        with suppress(ModelError):
            self.token_bytes(0)  # the first call is slow

    @property
    def problem(self) -> str | None:
        """Why the engine cannot serve, or None if it can."""
        if not self._serving.is_alive:
            return "the engine thread or a tensor-parallel worker has died"
        if (seconds := self._serving.busy_seconds) > self.settings.stall_seconds:
            return f"the engine has been in one step for {seconds:.0f} seconds"
        return None

    @property
    def encoder(self) -> PromptEncoder:
        return self._serving.encoder

    async def start(self, build: Callable[[], Job], caller: Caller) -> Run:
        """Submit a job's requests, once all of them are known to be valid."""
        job = await self.workers.run(caller, build)
        self._enqueue(len(job.prompts) * job.n, caller)
        choices = await self.workers.run(caller, partial(self._choices, job, caller))
        for choice in choices:
            caller.cleanup.callback(choice.stream.close)
            choice.stream.start()
        model = choices[0].stream.prompt.adapter or self.settings.model
        return Run(choices, job.n, self._record, model)

    def _enqueue(self, count: int, caller: Caller) -> None:
        """Count `count` sequences against the queue's limit until the caller's request ends.

        A key that is within its equal share is admitted even if other keys have filled the queue.
        """
        if count > (most := self.settings.max_queue):
            raise APIError(f"the request asks for {count} completions, but the queue holds {most}")
        queued, owner = self._queued, caller.owner
        share = max(1, most // len({owner, *(other for other in queued if queued[other])}))
        if queued.total() + count > most and queued[owner] + count > share:
            raise APIError(f"the queue of {most} completions is full; try again", 429, "queue_full")
        queued[owner] += count
        caller.cleanup.callback(queued.subtract, {owner: count})

    async def warm(self, build: Callable[[], Job], options: WarmOptions, caller: Caller) -> int:
        def prepare() -> Callable[[], Awaitable[int]]:
            (prompt,) = self._encoded(job := build(), caller, for_generation=False)
            generation = Generation.named(self._keywords(job, caller))
            return self._serving.warming(prompt.tokens, generation, options, caller.owner)

        self._enqueue(1, caller)
        warm = await self.workers.run(caller, prepare)
        return await warm()

    async def explain(self, build: Callable[[], Job], caller: Caller) -> Explanation:
        def prepare() -> tuple[EncodedPrompt, Generation]:
            (prompt,) = self._encoded(job := build(), caller)
            keywords = self._keywords(job, caller) | {"max_new_tokens": 1}
            return EncodedPrompt(prompt.tokens), Generation.named(keywords)

        self._enqueue(1, caller)
        request = await self.workers.run(caller, prepare)
        explain = await self._serving.dry_run(*request, caller.owner)
        return await self.workers.run(caller, explain, is_timed=False)

    async def embed(
        self, texts: Sequence[str], truncate_to: int | None, caller: Caller
    ) -> tuple[list[Any], int]:
        """Return each text's vector, and the number of tokens. Keys take turns, batch by batch."""
        from kvboost.server.embedder import Input, batches

        embedder = self.embedder
        assert embedder

        def checked(number: int, text: str) -> Input:
            caller.stop_if_left()
            return embedder.checked(number, text, truncate_to)

        self._enqueue(1, caller)
        inputs = await self.workers.run(caller, lambda: [checked(*x) for x in enumerate(texts)])
        vectors: dict[int, Any] = {}
        for batch in batches(inputs):
            async with self._embedding_locks[caller.owner]:
                found = await self._serving.between_steps(partial(embedder.embed, batch))
            vectors |= dict(zip((each.number for each in batch), found, strict=True))
        return [vectors[each.number] for each in inputs], sum(each.tokens for each in inputs)

    async def stats(self) -> Json:
        return await asyncio.to_thread(self.engine.cache_stats)

    async def count(self, build: Callable[[], Chat], salt: str | None, caller: Caller) -> int:
        """Count the tokens of a chat of any length. Each slice after the first may add a token."""

        def render() -> str:
            chat = build()
            return self.encoder.render(chat, True, caller.salt(salt)) if chat.messages else ""

        text, count = await self.workers.run(caller, render), 0
        for at in range(0, len(text), SLICE_CHARACTERS):
            part = text[at : at + SLICE_CHARACTERS]
            count += await self.workers.run(caller, partial(self.encoder.count, part))
        return count

    def token_bytes(self, token: int) -> bytes:
        return self._serving.token_bytes(token)

    def _encoded(
        self, job: Job, caller: Caller, for_generation: bool = True
    ) -> list[EncodedPrompt]:
        encoder, salt, encoded = self.encoder, caller.salt(job.generation.get("cache_salt")), []
        for prompt in job.prompts:
            caller.stop_if_left()
            prompt = (
                encoder.last_tokens(str(prompt), job.last_tokens) if job.last_tokens else prompt
            )
            encoded.append(encoder.prepare(prompt, for_generation=for_generation, salt=salt))
        return encoded

    def _choices(self, job: Job, caller: Caller) -> list[Choice]:
        try:
            streams = self._streams(job, caller)
        except OptionError as error:  # its message starts with the keyword's name
            keyword, _, rest = str(error).partition(" ")
            raise OptionError(f"{job.field_names.get(keyword, keyword)} {rest}") from None
        return [Choice(index, stream, job.prefill_only) for index, stream in enumerate(streams)]

    def _keywords(self, job: Job, caller: Caller) -> Json:
        salt, mode = job.generation.get("cache_salt"), job.generation.get("mode")
        scoped = {"cache_salt": caller.salt(salt), "mode": mode or self.settings.cache_mode}
        keywords = job.generation | scoped
        if (name := keywords.pop("model", None)) in self.engine.adapters:
            return keywords | {"adapter": name}
        if name in self.unloaded or (name and self.settings.adapter_path(name)):
            raise APIError("that adapter is not loaded", 404, "model_not_found")
        return keywords

    def _streams(self, job: Job, caller: Caller) -> list[ServedStream]:
        keywords: Json = self._keywords(job, caller)
        if keywords.get("max_new_tokens") is None:
            keywords["max_new_tokens"] = self.engine.context_length
        if job.prefill_only:
            keywords |= {"max_new_tokens": 1, "ignore_eos": True}
        streams = []
        if (seed := keywords.get("seed")) is not None:
            keywords["seed"] = seed % 2**64
        for prompt in self._encoded(job, caller):
            caller.stop_if_left()
            prompt = replace(prompt, end_tokens=prompt.end_tokens.union(job.stop_tokens))
            keywords["keep_tokens"] = self._kept_tokens(job, caller, prompt)
            streams += self._serving.streams(
                prompt, Generation.named(keywords), job.n, caller.owner, caller.entered
            )
        return streams

    def _kept_tokens(self, job: Job, caller: Caller, prompt: EncodedPrompt) -> int:
        """Count the prompt tokens that belong to the messages marked with `cache_control`."""
        if job.kept:
            with suppress(PromptError):
                (kept,) = self._encoded(Job([job.kept], job.generation), caller, False)
                return common_prefix(kept.tokens, prompt.tokens)
        return 0

    def _record(self, result: GenerationResult) -> None:
        self.metrics.add(result, self._serving.prefill_seconds(result.cached_tokens))
        current_request().add(result)
