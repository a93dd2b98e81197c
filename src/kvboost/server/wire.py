"""Response encoding: JSON, server-sent events, and each protocol's error format."""

import asyncio
import json
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any, cast
from uuid import uuid4

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from kvboost.errors import (
    BudgetError,
    ClosedError,
    ContextLengthError,
    KVBoostError,
    ModelError,
    UnsupportedError,
)
from kvboost.server.request_log import current_request, log

Json = dict[str, Any]

TGI_PATHS = ("/", "/generate", "/generate_stream", "/info")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
# Clients look for these words to tell that they should compact the history and try again.
TOO_LONG = {
    "openai": "This model's maximum context length is {limit} tokens. However, your messages "
    "resulted in {tokens} tokens, which exceeds the context window. Please reduce the length of "
    "the messages.",
    "anthropic": "prompt is too long: {tokens} tokens > {limit} maximum",
    "tgi": "`inputs` must have less than {limit} tokens. Given: {tokens}",
}
PING_SECONDS = 3.0
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class APIError(Exception):
    """An error to return to the client, with its HTTP status and optional error code."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        self.message, self.status, self.code = message, status, code
        self.too_long: dict[str, int] = {}  # "tokens" and "limit", if the prompt does not fit

    @classmethod
    def of(cls, error: Exception) -> "APIError":
        """Convert any exception to an `APIError`. An unexpected one is logged and becomes a 500."""
        if isinstance(error, APIError):
            return error
        if isinstance(error, ContextLengthError | BudgetError):
            refusal = cls(str(error), code="context_length_exceeded")
            if error.tokens and error.limit:
                refusal.too_long = {"tokens": error.tokens, "limit": error.limit}
            return refusal
        if isinstance(error, UnsupportedError):
            return cls(str(error), code="unsupported_parameter")
        if isinstance(error, KVBoostError):
            failures = {ClosedError: (503, "engine_stopped"), ModelError: (500, "model_error")}
            return cls(str(error), *failures.get(type(error), (400, None)))
        # Only the type and traceback are logged, because the message may quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        log.error("%s failed with %s, at\n%s", current_request().id, type(error).__name__, where)
        return cls(f"the server failed with {type(error).__name__}", 500)

    def body(self, path: str) -> Json:
        """Return the error body in the format of the protocol that `path` belongs to."""
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        protocol = "tgi" if path in TGI_PATHS else "openai"
        protocol = "anthropic" if path.startswith("/v1/messages") else protocol
        message = self.message
        if self.too_long:
            message = f"{TOO_LONG[protocol].format(**self.too_long)} ({message})"
        if protocol == "anthropic":
            return {"type": "error", "error": {"type": kind, "message": message}}
        if protocol == "tgi":
            kinds = {429: "overloaded", 500: "generation", 503: "generation"}
            return {"error": message, "error_type": kinds.get(self.status, "validation")}
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}

    def record(self) -> None:
        """Note this error in the request's log line."""
        request = current_request()
        request.status = self.status
        request.error = self.code or ERROR_TYPES.get(self.status, "invalid_request_error")

    def response(self, path: str) -> Response:
        self.record()
        response = json_response(self.body(path), self.status)
        response.headers.update(ERROR_HEADERS.get(self.status, {}))
        return response


def new_id(prefix: str) -> str:
    return prefix + uuid4().hex


def json_response(value: Any, status: int = 200) -> Response:
    """Return a JSON response. It is escaped to ASCII, so encoding cannot fail on any text."""
    return Response(json.dumps(value), status, media_type="application/json")


def json_list_response(head: Json, name: str, items: Iterable[Json]) -> Response:
    """Return `head` with a long list. Each item is encoded alone, as encoding holds the GIL."""
    start = json.dumps(head | {name: []}).removesuffix("]}")
    return Response(f"{start}{', '.join(map(json.dumps, items))}]}}", media_type="application/json")


class _EventStream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Stream without Starlette's disconnect listener, since `Guard` already has one."""
        async with aclosing(cast(AsyncGenerator[str, None], self.body_iterator)):
            await self.stream_response(send)


def events(
    source: AsyncIterator[Json | str],
    *,
    named: bool = False,
    ping: Callable[[], Json] | None = None,
) -> Response:
    """Return a server-sent event stream. If the source fails, `Guard` sends the last event.

    With `named`, each event gets an `event:` line with its "type". Whenever the source has been
    silent for `PING_SECONDS`, the event that `ping` returns is sent, or else a comment.
    """

    async def encoded() -> AsyncIterator[str]:
        while True:
            coming = asyncio.ensure_future(anext(source, None))
            try:
                while not coming.done():
                    await asyncio.wait([coming], timeout=PING_SECONDS)
                    if not coming.done():
                        yield _event(ping(), named) if ping else ": ping\n\n"
                if (data := coming.result()) is None:
                    return
            finally:
                coming.cancel()
            yield _event(data, named)

    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return _EventStream(encoded(), headers=unbuffered, media_type="text/event-stream")


def failure_event(refusal: APIError, path: str, events_sent: int) -> str:
    """Return the event that ends a failed stream, in the format of the path's protocol."""
    refusal.record()
    body = refusal.body(path)
    if path.startswith("/v1/responses"):
        # The API puts the fields at the top level, but its SDKs raise only on an "error" key.
        body |= body["error"] | {"type": "error", "sequence_number": events_sent}
    return _event(body, named="type" in body)


def _event(data: Json | str, named: bool) -> str:
    if isinstance(data, str):
        return f"data: {data}\n\n"
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"
