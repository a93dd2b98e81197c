"""The cluster's entry point: checks a request, then forwards it to one replica or to all."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from xxhash import xxh3_64_intdigest

from kvboost.cluster.merging import merged
from kvboost.cluster.replica import Forwarded
from kvboost.routing import marks_of
from kvboost.server.guard import guarded
from kvboost.server.settings import Settings
from kvboost.server.wire import APIError, failure_event

BROADCAST_PATHS = "/v1/cache", "/v1/adapters/", "/v1/stats", "/metrics"
FORWARDED_SCOPE = "type", "http_version", "method", "scheme", "path", "query_string", "headers"
MAX_HASHED_BYTES = 1 << 19  # of a request body, for routing
REPLICA_LOST = "the replica was lost; try again"


class Gateway:
    """The ingress deployment. It applies the same guard as a single server does."""

    def __init__(self, replicas: Any, settings: Settings) -> None:
        self._replicas, self._app = replicas, guarded(self._forward, settings)

    async def __call__(self, request: Request) -> Response:
        return _AppResponse(self._app)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, tenant = (await receive())["body"], scope["state"]["caller"].tenant
        marks = await asyncio.to_thread(_marks, body, tenant)
        request = Forwarded({name: scope[name] for name in FORWARDED_SCOPE}, body, marks)
        try:
            if scope["path"].startswith(BROADCAST_PATHS):
                answers = await self._replicas.broadcast("answer_buffered", request).results_async()
                await merged(answers)(scope, receive, send)
            else:
                await self._relay(request, send)
        except RayError:
            raise APIError(REPLICA_LOST, 503) from None

    async def _relay(self, request: Forwarded, send: Send) -> None:
        """Stream one replica's response. If the replica dies midway, end with an error event."""
        messages, response_started = (
            self._replicas.options(stream=True).answer.remote(request),
            False,
        )
        try:
            async for message in messages:
                await send(message)
                response_started = True
        except RayError:
            if not response_started:
                raise
            event = failure_event(APIError(REPLICA_LOST, 503), request.scope["path"]).encode()
            await send({"type": "http.response.body", "body": event})
        finally:
            messages.cancel()


class _AppResponse(Response):
    """Wraps an ASGI application as a response, which Ray Serve calls in the same way."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _marks(body: bytes, tenant: str | None) -> list[int]:
    """Return the routing marks of the raw body, seeded by the request's cache namespace."""
    parsed: Any = {}
    with suppress(ValueError):
        parsed = json.loads(body)
    namespace = [parsed.get(x) for x in ("cache_salt", "model")] if isinstance(parsed, dict) else []
    return marks_of(
        body[:MAX_HASHED_BYTES], xxh3_64_intdigest(json.dumps([tenant, *namespace]).encode())
    )
