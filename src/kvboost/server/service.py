"""The engine as the routes use it: by jobs, within the queue's limit, and never blocking."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kvboost.api import AsyncStream, KVBoost, client_of
from kvboost.api.explain import explain
from kvboost.arrays import Ints, common_prefix
from kvboost.cache.retention import Retention
from kvboost.chat.prompts import MOST_CHARACTERS_PER_TOKEN
from kvboost.chat.tools import CallReader
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.request import Request
from kvboost.errors import ModelError, PromptError
from kvboost.options import Generation
from kvboost.reports import Explanation
from kvboost.results import GenerationResult
from kvboost.server.access import Caller
from kvboost.server.job import Job, Tool
from kvboost.server.metrics import Metrics
from kvboost.server.run import Choice, Run
from kvboost.server.settings import Settings
from kvboost.server.wire import Json, Refusal, log


class Service:
    def __init__(self, engine: KVBoost, settings: Settings) -> None:
        self.engine, self.settings, self.metrics = engine, settings, Metrics()
        self._client, self.queued = client_of(engine), 0
        self.unloaded: set[str] = set()  # adapters, whose names must not fall to the model itself
        self.special = frozenset(engine.tokenizer.all_special_ids)
        with suppress(ModelError):
            self.spelling(0)  # which is slow the first time

    @property
    def is_alive(self) -> bool:
        return self._client.is_alive

    @property
    def _inputs(self) -> InputProcessor:
        return self._client.inputs

    async def start(self, job: Job, caller: Caller) -> Run:
        self._enqueue(len(job.prompts) * job.n, caller)
        choices = await asyncio.to_thread(self._choices, job, caller)
        for choice in choices:
            caller.on_leaving.callback(choice.stream.close)
        reply = choices[0].stream.request.reply
        name = reply and reply.generation.adapter
        await (run := Run(choices, job.n, self._ended, name or self.settings.model)).begin()
        return run

    def _enqueue(self, count: int, caller: Caller) -> None:
        """Take places in the queue until the caller leaves."""
        if count > (most := self.settings.max_queue):
            raise Refusal(f"the request asks for {count} replies, but the queue holds {most}")
        if self.queued + count > most:
            raise Refusal(f"the queue of {most} replies is full; try again", 429, "queue_full")
        self.queued += count
        caller.on_leaving.callback(self._dequeue, count)

    async def warm(self, job: Job, terms: Retention, caller: Caller) -> int:
        def make() -> Request:
            (tokens,) = self.tokens(job, for_reply=False)
            return self._inputs.warming(
                tokens, 0, terms, Generation.named(self._given(job, caller))
            )

        return (await self._done(make, caller)).chunks_stored

    async def explain(self, job: Job, caller: Caller) -> Explanation:
        def make() -> Request:
            generation = Generation.named(self._given(job, caller) | {"max_new_tokens": 1})
            return self._inputs.request(self.tokens(job)[0], generation, dry=True, counted=False)

        return await asyncio.to_thread(explain, self._client, await self._done(make, caller))

    async def stats(self) -> Json:
        return await asyncio.to_thread(self.engine.cache_stats)

    async def count(self, job: Job) -> int:
        tools, (prompt,) = [tool.described() for tool in job.tools], job.prompts
        return await asyncio.to_thread(self._inputs.encoder.count, prompt, tools, job.continues)

    def tokens(self, job: Job, *, for_reply: bool = True) -> list[Ints]:
        tools = [tool.described() for tool in job.tools]
        encode = partial(self._inputs.encoder.encode, for_reply=for_reply, tools=tools)
        if job.last_tokens:
            most = MOST_CHARACTERS_PER_TOKEN * min(job.last_tokens, self.engine.context_length + 1)
            whole = (self._inputs.encoder.whole(str(prompt)[-most:]) for prompt in job.prompts)
            return [encode(each[-job.last_tokens :]) for each in whole]
        return [encode(prompt, continues=job.continues) for prompt in job.prompts]

    def spelling(self, token: int) -> bytes:
        return self._inputs.grammars.tokenizer.decode_bytes([token]).removeprefix(b"\xff")

    def _choices(self, job: Job, caller: Caller) -> list[Choice]:
        tools = {tool.name: self._test_of(tool, job) for tool in job.callable}
        streams, most = enumerate(self._streams(job, caller)), 1 if job.one_call else None
        return [
            Choice(index, stream, CallReader(tools), most, job.mute) for index, stream in streams
        ]

    def _test_of(self, tool: Tool, job: Job) -> Callable[[Json], bool]:
        if tool.strict and job.choice == "auto":  # a required call cannot but fit
            return self._inputs.grammars.test_of({"type": "object"} | tool.parameters)
        return lambda _: True

    async def _done(self, make: Callable[[], Request], caller: Caller) -> Request:
        self._enqueue(1, caller)
        async with self._stream(await asyncio.to_thread(make), caller) as stream:
            await stream.next_piece()
            return stream.request

    def _stream(self, request: Request, caller: Caller) -> AsyncStream:
        return AsyncStream(request, caller.entered, self._client.submit, None)

    def _given(self, job: Job, caller: Caller) -> Json:
        salt, mode = job.generation.get("cache_salt"), job.generation.get("mode")
        own = {"cache_salt": caller.salt(salt), "mode": mode or self.settings.cache_mode}
        given = job.generation | own
        if (name := given.pop("model", None)) in self.engine.adapters:
            return given | {"adapter": name}
        if name in self.unloaded or (name and self.settings.adapter_path(name)):
            raise Refusal("that adapter is not loaded", 404, "model_not_found")
        return given

    def _streams(self, job: Job, caller: Caller) -> list[AsyncStream]:
        given: Json = self._given(job, caller) | {"json_schema": job.schema()}
        if given.get("max_new_tokens") is None:
            given["max_new_tokens"] = self.engine.context_length
        if job.mute:
            given |= {"max_new_tokens": 1, "ignore_eos": True}
        streams, seed = [], given.get("seed")
        for prompt in self.tokens(job):
            given["keep_tokens"] = self._kept(job, prompt)
            for number in range(job.n):
                given["seed"] = None if seed is None else (seed + number) % 2**64
                # Clients ask for more than they expect, so a lack of room is only "length".
                request = self._inputs.request(prompt, Generation.named(given), elastic=True)
                streams.append(self._stream(request, caller))
        return streams

    def _kept(self, job: Job, prompt: Ints) -> int:
        """Some templates refuse a chat with no user in it."""
        for more in ([], [{"role": "user", "content": ""}]) if job.kept else ():
            with suppress(PromptError):
                beginning = Job([[*job.kept, *more]], {}, tools=job.tools)
                return common_prefix(self.tokens(beginning, for_reply=False)[0], prompt)
        return 0

    def _ended(self, result: GenerationResult) -> None:
        self.metrics.add(result, self._client.seconds_to_read(result.cached_tokens))
        log.info(
            "%d prompt tokens (%d cached, %d moved), first token in %.0f ms, %d generated",
            *(result.prompt_tokens, result.cached_tokens, result.moved_tokens),
            *(result.ttft_ms, result.generated_tokens),
        )

    def _dequeue(self, count: int) -> None:
        self.queued -= count
