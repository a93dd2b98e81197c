"""Runs the routes' jobs on the engine, within the queue's limit and without blocking."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kvboost.api import KVBoost
from kvboost.api.serving import ServedStream, ServingEngine
from kvboost.arrays import common_prefix
from kvboost.chat.conversation import Chat
from kvboost.chat.prompts import MAX_CHARACTERS_PER_TOKEN, EncodedPrompt
from kvboost.errors import ModelError, OptionError, PromptError
from kvboost.options import Generation
from kvboost.reports import Explanation
from kvboost.results import GenerationResult
from kvboost.server.access import Caller
from kvboost.server.job import Job
from kvboost.server.metrics import Metrics
from kvboost.server.response_store import ResponseStore
from kvboost.server.run import Choice, Run
from kvboost.server.settings import Settings
from kvboost.server.wire import APIError, Json, log


class Service:
    """The state that all routes share."""

    def __init__(self, engine: KVBoost, settings: Settings) -> None:
        self.engine, self.settings, self.metrics = engine, settings, Metrics()
        self._serving, self.queued = ServingEngine(engine), 0
        self.unloaded: set[str] = set()  # adapter names, which must not fall back to the base model
        self.responses = ResponseStore()
        self.special = frozenset(engine.tokenizer.all_special_ids)
        with suppress(ModelError):
            self.token_bytes(0)  # the first call is slow

    @property
    def is_alive(self) -> bool:
        return self._serving.is_alive

    async def start(self, job: Job, caller: Caller) -> Run:
        """Submit a job's requests, once all of them are known to be valid."""
        self._enqueue(len(job.prompts) * job.n, caller)
        choices = await asyncio.to_thread(self._choices, job, caller)
        for choice in choices:
            caller.cleanup.callback(choice.stream.close)
            choice.stream.start()
        model = choices[0].stream.prompt.adapter or self.settings.model
        return Run(choices, job.n, self._record, model)

    def _enqueue(self, count: int, caller: Caller) -> None:
        """Hold `count` places in the queue until the caller's request ends."""
        if count > (most := self.settings.max_queue):
            raise APIError(f"the request asks for {count} completions, but the queue holds {most}")
        if self.queued + count > most:
            raise APIError(f"the queue of {most} completions is full; try again", 429, "queue_full")
        self.queued += count
        caller.cleanup.callback(self._dequeue, count)

    async def warm(
        self, job: Job, pin: bool, ttl: float | None, is_passage: bool, caller: Caller
    ) -> int:
        self._enqueue(1, caller)
        (prompt,) = await asyncio.to_thread(self._encoded, job, caller, for_generation=False)
        return await self._serving.warm(
            prompt.tokens, Generation.named(self._keywords(job, caller)), pin, ttl, is_passage
        )

    async def explain(self, job: Job, caller: Caller) -> Explanation:
        self._enqueue(1, caller)
        generation = Generation.named(self._keywords(job, caller) | {"max_new_tokens": 1})
        (prompt,) = await asyncio.to_thread(self._encoded, job, caller)
        return await self._serving.explain(prompt.tokens, generation)

    async def stats(self) -> Json:
        return await asyncio.to_thread(self.engine.cache_stats)

    async def count(self, chat: Chat, cache_salt: str | None, caller: Caller) -> int:
        return await asyncio.to_thread(self._serving.encoder.count, chat, caller.salt(cache_salt))

    def token_bytes(self, token: int) -> bytes:
        return self._serving.token_bytes(token)

    def _encoded(
        self, job: Job, caller: Caller, for_generation: bool = True
    ) -> list[EncodedPrompt]:
        encoder, salt = self._serving.encoder, caller.salt(job.generation.get("cache_salt"))
        encode = partial(encoder.prepare, for_generation=for_generation, salt=salt)
        if job.last_tokens:
            most = MAX_CHARACTERS_PER_TOKEN * min(job.last_tokens, self.engine.context_length + 1)
            whole = (encoder.tokenize(str(prompt)[-most:]) for prompt in job.prompts)
            return [encode(each[-job.last_tokens :]) for each in whole]
        return [encode(prompt) for prompt in job.prompts]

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
        streams, seed = [], keywords.get("seed")
        for prompt in self._encoded(job, caller):
            prompt = replace(prompt, end_tokens=prompt.end_tokens.union(job.stop_tokens))
            keywords["keep_tokens"] = self._kept_tokens(job, caller, prompt)
            for number in range(job.n):
                keywords["seed"] = None if seed is None else (seed + number) % 2**64
                generation = Generation.named(keywords)
                streams.append(self._serving.stream(prompt, generation, caller.entered))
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
        log.info(
            "%d prompt tokens (%d cached, %d moved), TTFT %.0f ms, %d generated",
            *(result.prompt_tokens, result.cached_tokens, result.moved_tokens),
            *(result.ttft_ms, result.generated_tokens),
        )

    def _dequeue(self, count: int) -> None:
        self.queued -= count
