"""The routes for operators: health, metrics, statistics, warming and explaining."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import StrictInt

from kvboost.server.job import Job
from kvboost.server.routes.chat import Message, Named
from kvboost.server.routes.common import Asker, Cached, Served
from kvboost.server.wire import Refusal, answer

router = APIRouter()


class Text(Cached):
    prompt: str | list[StrictInt] | None = None
    messages: list[Message] | None = None
    tools: Sequence[Named] = ()

    def job(self) -> Job:
        if (self.prompt is None) == (self.messages is None):
            raise Refusal('give either "prompt" or "messages"')
        prompt: Any = self.prompt or [each.plain() for each in self.messages or ()]
        return Job([prompt], self.caching(), tools=[each.tool() for each in self.tools])


class Warm(Text):
    pin: bool = False
    ttl: float | None = None


@router.get("/health")
async def health(service: Served) -> Response:
    if not service.is_alive:
        raise Refusal("the engine thread or a tensor-parallel worker has died", 503)
    return answer({"status": "ok"})


@router.get("/metrics")
async def metrics(caller: Asker, service: Served) -> Response:
    caller.require_admin("/metrics")
    exposition = service.metrics.exposition(await service.stats())
    return Response(exposition, media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/stats")
async def stats(caller: Asker, service: Served) -> Response:
    caller.require_admin("/v1/stats")
    seen = {"saved_seconds": service.metrics.saved_seconds, "recent": list(service.metrics.recent)}
    return answer({"model": service.settings.model} | await service.stats() | seen)


@router.delete("/v1/cache")
async def clear(caller: Asker, service: Served) -> Response:
    caller.require_admin("clearing the cache")
    await asyncio.to_thread(service.engine.reset_cache)
    return answer(await service.stats())


@router.post("/v1/warm")
async def warm(body: Warm, caller: Asker, service: Served) -> Response:
    if body.pin:
        caller.require_admin("pinning, which takes cache space from other clients,")
    chunks = await service.warm(body.job(), body.pin, body.ttl, caller)
    return answer({"new_chunks": chunks})


@router.post("/v1/explain")
async def explain(body: Text, caller: Asker, service: Served) -> Response:
    return answer(asdict(await service.explain(body.job(), caller)))
