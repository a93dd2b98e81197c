"""Checks a request as a server would, and hands it to a replica, or to all of them."""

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
from kvboost.server.wire import Refusal, failure_event

FOR_ALL = "/v1/cache", "/v1/adapters/", "/v1/stats", "/metrics"
PASSED_ON = "type", "http_version", "method", "scheme", "path", "query_string", "headers"
MOST_MARKED = 1 << 19  # bytes of a body
LOST = "the replica was lost; try again"


class Gateway:
    def __init__(self, replicas: Any, settings: Settings) -> None:
        self._replicas, self._app = replicas, guarded(self._forward, settings)

    async def __call__(self, request: Request) -> Response:
        return _Handed(self._app)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, tenant = (await receive())["body"], scope["state"]["caller"].tenant
        marks = await asyncio.to_thread(_marks, body, tenant)
        request = Forwarded({name: scope[name] for name in PASSED_ON}, body, marks)
        try:
            if scope["path"].startswith(FOR_ALL):
                answers = await self._replicas.broadcast("answer_whole", request).results_async()
                await merged(answers)(scope, receive, send)
            else:
                await self._relay(request, send)
        except RayError:
            raise Refusal(LOST, 503) from None

    async def _relay(self, request: Forwarded, send: Send) -> None:
        messages, began = self._replicas.options(stream=True).answer.remote(request), False
        try:
            async for message in messages:
                await send(message)
                began = True
        except RayError:
            if not began:
                raise
            event = failure_event(Refusal(LOST, 503), request.scope["path"]).encode()
            await send({"type": "http.response.body", "body": event})
        finally:
            messages.cancel()


class _Handed(Response):
    """Ray Serve calls a response as it would an application."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _marks(body: bytes, tenant: str | None) -> list[int]:
    """Of the body as it is written, within the namespace that its KV will have."""
    named: Any = {}
    with suppress(ValueError):
        named = json.loads(body)
    own = [named.get(x) for x in ("cache_salt", "model")] if isinstance(named, dict) else []
    return marks_of(body[:MOST_MARKED], xxh3_64_intdigest(json.dumps([tenant, *own]).encode()))
