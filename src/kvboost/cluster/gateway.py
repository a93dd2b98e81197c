"""The cluster's entry point: checks a request, then forwards it to one replica or to all."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from xxhash import xxh3_64_intdigest

from kvboost.cluster.merging import first_found, merged
from kvboost.cluster.replica import Forwarded
from kvboost.routing import marks_of
from kvboost.server.bodies import count_delimiters
from kvboost.server.guard import guarded
from kvboost.server.request_log import ID_HEADER, configure_logging
from kvboost.server.settings import MAX_JSON_DELIMITERS, Settings
from kvboost.server.wire import APIError, Json
from kvboost.server.workers import Workers

BROADCAST_PATHS = "/v1/cache", "/v1/adapters/", "/v1/stats", "/metrics"
RESPONSES = "/v1/responses"  # each replica stores those that it has served
FORWARDED_SCOPE = "type", "http_version", "method", "scheme", "path", "query_string", "headers"
MAX_HASHED_BYTES = 1 << 19  # of a request body, for routing
REPLICA_LOST = "the replica was lost; try again"


class Gateway:
    """The ingress deployment. It applies the same guard as a single server does."""

    def __init__(self, replicas: Any, settings: Settings) -> None:
        self._replicas, self._app = replicas, guarded(self._forward, settings)
        self._workers = Workers()
        configure_logging(settings.log_level)

    async def __call__(self, request: Request) -> Response:
        return _AppResponse(self._app)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, caller, path = (await receive())["body"], scope["state"]["caller"], scope["path"]
        tenant = caller.tenant
        parsed = await self._workers.run(caller, partial(_parsed, body)) if body else {}
        stored: dict[str, str] = {}
        try:
            if path == RESPONSES and (ids := _stored_ids(parsed)):
                for texts in await self._broadcast("stored", tenant, ids):
                    stored |= texts
            text = "".join(stored.values()).encode() + body  # the conversation, for the router
            mark = partial(_marks, text, parsed, tenant)
            marks = await self._workers.run(caller, mark) if text else []
            forwarded = {name: scope[name] for name in FORWARDED_SCOPE}
            request = Forwarded(forwarded, body, marks, tenant, stored)
            is_shared = path == "/v1/warm" and parsed.get("shared")
            if is_shared or path.startswith((*BROADCAST_PATHS, f"{RESPONSES}/")):
                answers = await self._broadcast("answer_buffered", request)
                combine = first_found if path.startswith(RESPONSES) else merged
                await combine(answers)(scope, receive, send)
            else:
                await self._relay(request, send)
        except (RayError, RayServeException):
            raise APIError(REPLICA_LOST, 503) from None

    async def _broadcast(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every replica, and return the results of those that are alive.

        A dead replica's state is gone with it. Any other error is raised, since that replica may
        come back without having made the change.
        """
        call = self._replicas.broadcast(method, *arguments)
        results = await call.results_async(return_exceptions=True)
        alive = [result for result in results if not isinstance(result, ActorDiedError)]
        for result in alive or results:
            if isinstance(result, BaseException):
                raise result
        return alive

    async def _relay(self, request: Forwarded, send: Send) -> None:
        """Stream one replica's response."""
        messages = self._replicas.options(stream=True).answer.remote(request)
        try:
            async for message in messages:
                await send(message)
        finally:
            messages.cancel()


class _AppResponse(Response):
    """Wraps an ASGI application as a response, which Ray Serve calls in the same way."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                del MutableHeaders(scope=message)[ID_HEADER]  # Ray's proxy appends it
            await send(message)

        await self._app(scope, receive, send_without_id)


def _parsed(body: bytes) -> Json:
    """Return the body's object, or an empty one. The replica reports what is wrong with it."""
    with suppress(ValueError, RecursionError):
        if count_delimiters(body) <= MAX_JSON_DELIMITERS and isinstance(
            parsed := json.loads(body), dict
        ):
            return parsed
    return {}


def _stored_ids(body: Json) -> list[str]:
    """Return the ids of the stored response and the stored items that a request refers to."""
    items = body["input"] if isinstance(body.get("input"), list) else []
    references = [x for x in items if isinstance(x, dict) and x.keys() <= {"type", "id"}]
    ids = [body.get("previous_response_id"), *(item.get("id") for item in references)]
    return [each for each in ids if isinstance(each, str)]


def _marks(text: bytes, body: Json, tenant: str | None) -> list[int]:
    """Return the routing marks of a request's raw text, seeded by its cache namespace."""
    namespace = json.dumps([tenant, body.get("cache_salt"), body.get("model")])
    return marks_of(text[:MAX_HASHED_BYTES], xxh3_64_intdigest(namespace.encode()))
