"""JSON, server-sent events and errors, as each protocol's clients expect them."""

import json
import logging
import traceback
from collections.abc import AsyncIterator
from typing import Any
from uuid import uuid4

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from kvboost.errors import ClosedError, ContextLengthError, KVBoostError, ModelError

log = logging.getLogger("kvboost")

Json = dict[str, Any]

TGI_PATHS = ("/", "/generate", "/generate_stream", "/info")
KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        self.message, self.status, self.code = message, status, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextLengthError):
            return cls(str(error), code="context_length_exceeded")
        if isinstance(error, KVBoostError):
            return cls(str(error), {ClosedError: 503, ModelError: 500}.get(type(error), 400))
        # Its message may quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        log.error("a request failed with %s, at\n%s", type(error).__name__, where)
        return cls(f"the server failed with {type(error).__name__}", 500)

    def body(self, path: str) -> Json:
        kind = KINDS.get(self.status, "invalid_request_error")
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        if path in TGI_PATHS:
            kinds = {429: "overloaded", 500: "generation", 503: "generation"}
            return {"error": self.message, "error_type": kinds.get(self.status, "validation")}
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> Response:
        response = answer(self.body(path), self.status)
        response.headers.update(HEADERS.get(self.status, {}))
        return response


def unsupported(what: str) -> Refusal:
    return Refusal(f"{what} is not supported by this server", code="unsupported_parameter")


def new_id(prefix: str) -> str:
    return prefix + uuid4().hex


def answer(value: Any, status: int = 200) -> Response:
    """In ASCII, so that no text can fail to be encoded."""
    return Response(json.dumps(value), status, media_type="application/json")


class _Events(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The guard already listens for a disconnection."""
        await self.stream_response(send)


def events(source: AsyncIterator[Json | str], path: str, *, named: bool = False) -> Response:
    """With `named`, each event is called by its "type". A failure is the last event."""

    async def written() -> AsyncIterator[str]:
        try:
            async for data in source:
                yield _event(data, named)
        except Exception as error:
            yield failure_event(Refusal.of(error), path)

    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return _Events(written(), headers=unbuffered, media_type="text/event-stream")


def failure_event(refusal: Refusal, path: str) -> str:
    named = path.startswith(("/v1/messages", "/v1/responses"))
    return _event(({"type": "error"} if named else {}) | refusal.body(path), named)


def _event(data: Json | str, named: bool) -> str:
    if isinstance(data, str):
        return f"data: {data}\n\n"
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"
