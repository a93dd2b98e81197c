"""Runs the routes' jobs on the engine, within the queue's limit and without blocking."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kvboost.api import KVBoost
from kvboost.api.serving import ServedStream, ServingEngine
from kvboost.arrays import Ints, common_prefix
from kvboost.chat.prompts import MAX_CHARACTERS_PER_TOKEN
from kvboost.chat.tools import ToolCallParser
from kvboost.errors import ModelError, PromptError
from kvboost.options import Generation
from kvboost.reports import Explanation
from kvboost.results import GenerationResult
from kvboost.server.access import Caller
from kvboost.server.job import Job, Tool
from kvboost.server.metrics import Metrics
from kvboost.server.run import Choice, Run
from kvboost.server.settings import Settings
from kvboost.server.wire import APIError, Json, log


class Service:
    """The state that all routes share."""

    def __init__(self, engine: KVBoost, settings: Settings) -> None:
        self.engine, self.settings, self.metrics = engine, settings, Metrics()
        self._serving, self.queued = ServingEngine(engine), 0
        self.unloaded: set[str] = set()  # adapter names, which must not fall back to the base model
        self.special = frozenset(engine.tokenizer.all_special_ids)
        with suppress(ModelError):
            self.token_bytes(0)  # the first call is slow

    @property
    def is_alive(self) -> bool:
        return self._serving.is_alive

    async def start(self, job: Job, caller: Caller) -> Run:
        """Submit a job's requests, and return once each has its first token."""
        self._enqueue(len(job.prompts) * job.n, caller)
        choices = await asyncio.to_thread(self._choices, job, caller)
        for choice in choices:
            caller.cleanup.callback(choice.stream.close)
        model = choices[0].stream.prompt.adapter or self.settings.model
        await (run := Run(choices, job.n, self._record, model)).begin()
        return run

    def _enqueue(self, count: int, caller: Caller) -> None:
        """Hold `count` places in the queue until the caller's request ends."""
        if count > (most := self.settings.max_queue):
            raise APIError(f"the request asks for {count} completions, but the queue holds {most}")
        if self.queued + count > most:
            raise APIError(f"the queue of {most} completions is full; try again", 429, "queue_full")
        self.queued += count
        caller.cleanup.callback(self._dequeue, count)

    async def warm(self, job: Job, pin: bool, ttl: float | None, caller: Caller) -> int:
        self._enqueue(1, caller)
        (tokens,) = await asyncio.to_thread(self.tokens, job, for_generation=False)
        return await self._serving.warm(
            tokens, Generation.named(self._keywords(job, caller)), pin, ttl
        )

    async def explain(self, job: Job, caller: Caller) -> Explanation:
        self._enqueue(1, caller)
        generation = Generation.named(self._keywords(job, caller) | {"max_new_tokens": 1})
        (tokens,) = await asyncio.to_thread(self.tokens, job)
        return await self._serving.explain(tokens, generation)

    async def stats(self) -> Json:
        return await asyncio.to_thread(self.engine.cache_stats)

    async def count(self, job: Job) -> int:
        tools, (prompt,) = [tool.to_template() for tool in job.tools], job.prompts
        return await asyncio.to_thread(self._serving.encoder.count, prompt, tools, job.continues)

    def tokens(self, job: Job, *, for_generation: bool = True) -> list[Ints]:
        tools = [tool.to_template() for tool in job.tools]
        encode = partial(self._serving.encoder.encode, for_generation=for_generation, tools=tools)
        if job.last_tokens:
            most = MAX_CHARACTERS_PER_TOKEN * min(job.last_tokens, self.engine.context_length + 1)
            whole = (self._serving.encoder.tokenize(str(prompt)[-most:]) for prompt in job.prompts)
            return [encode(each[-job.last_tokens :]) for each in whole]
        return [encode(prompt, continues=job.continues) for prompt in job.prompts]

    def token_bytes(self, token: int) -> bytes:
        return self._serving.token_bytes(token)

    def _choices(self, job: Job, caller: Caller) -> list[Choice]:
        tools = {tool.name: self._validator(tool, job) for tool in job.callable}
        streams, most = enumerate(self._streams(job, caller)), 1 if job.one_call else None
        return [
            Choice(index, stream, ToolCallParser(tools), most, job.prefill_only)
            for index, stream in streams
        ]

    def _validator(self, tool: Tool, job: Job) -> Callable[[Json], bool]:
        if tool.strict and job.choice == "auto":  # a required call is constrained, so it fits
            return self._serving.validator({"type": "object"} | tool.parameters)
        return lambda _: True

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
        keywords: Json = self._keywords(job, caller) | {"json_schema": job.schema()}
        if keywords.get("max_new_tokens") is None:
            keywords["max_new_tokens"] = self.engine.context_length
        if job.prefill_only:
            keywords |= {"max_new_tokens": 1, "ignore_eos": True}
        streams, seed = [], keywords.get("seed")
        for prompt in self.tokens(job):
            keywords["keep_tokens"] = self._kept_tokens(job, prompt)
            for number in range(job.n):
                keywords["seed"] = None if seed is None else (seed + number) % 2**64
                generation = Generation.named(keywords)
                streams.append(self._serving.stream(prompt, generation, caller.entered))
        return streams

    def _kept_tokens(self, job: Job, prompt: Ints) -> int:
        """Count the prompt tokens that belong to the messages marked with `cache_control`."""
        # Some templates refuse a chat with no user message in it.
        for more in ([], [{"role": "user", "content": ""}]) if job.kept else ():
            with suppress(PromptError):
                beginning = Job([[*job.kept, *more]], {}, tools=job.tools)
                return common_prefix(self.tokens(beginning, for_generation=False)[0], prompt)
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
