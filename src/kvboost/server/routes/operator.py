"""The routes for operators: health, metrics, statistics, warming and explaining."""

import asyncio
from dataclasses import asdict

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field

from kvboost.api.serving import WarmOptions
from kvboost.chat.protocols.openai import Message, OpenAIChat
from kvboost.server.bodies import new_router
from kvboost.server.job import Job
from kvboost.server.routes.common import CacheBody, CallerDep, ServiceDep, TokenIds
from kvboost.server.wire import APIError, json_response

router = new_router()


class Text(CacheBody, OpenAIChat):
    prompt: str | TokenIds | None = None
    messages: list[Message] = Field(default_factory=list)

    def job(self) -> Job:
        if (self.prompt is not None) == ("messages" in self.model_fields_set):
            raise APIError('give either "prompt" or "messages"')
        return Job([self.chat() if self.prompt is None else self.prompt], self.caching())


class Warm(Text):
    pin: bool = False
    ttl: float | None = None
    passage: bool = False
    shared: bool = False


@router.get("/health")
async def health(service: ServiceDep) -> Response:
    if problem := service.problem:
        raise APIError(problem, 503, "engine_stopped")
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(caller: CallerDep, service: ServiceDep) -> Response:
    caller.require_admin("/metrics")
    exposition = service.metrics.exposition(await service.stats())
    return Response(exposition, media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/stats")
async def stats(caller: CallerDep, service: ServiceDep) -> Response:
    caller.require_admin("/v1/stats")
    seen = {"saved_seconds": service.metrics.saved_seconds, "recent": list(service.metrics.recent)}
    return json_response({"model": service.settings.model} | await service.stats() | seen)


@router.delete("/v1/cache")
async def clear(caller: CallerDep, service: ServiceDep) -> Response:
    caller.require_admin("clearing the cache")
    await asyncio.to_thread(service.engine.reset_cache)
    return json_response(await service.stats())


@router.post("/v1/warm")
async def warm(body: Warm, caller: CallerDep, service: ServiceDep) -> Response:
    if body.pin:
        caller.require_admin("pinning, which takes cache space from other clients,")
    if body.shared:
        caller.require_admin("sharing text with every key")
        if body.cache_salt is not None:
            raise APIError("shared text belongs to no namespace, so it takes no cache_salt")
    chunks = await service.warm(
        body.job, WarmOptions(body.pin, body.ttl, body.passage, body.shared), caller
    )
    return json_response({"new_chunks": chunks})


@router.post("/v1/explain")
async def explain(body: Text, caller: CallerDep, service: ServiceDep) -> Response:
    return json_response(asdict(await service.explain(body.job, caller)))
