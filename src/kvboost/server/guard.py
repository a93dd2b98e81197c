"""Middleware for every request: authentication, body limits, timeouts, and aborts."""

import asyncio
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvboost.server.access import Allowance, Caller, identify
from kvboost.server.request_log import RequestLog, current_request
from kvboost.server.routes.dashboard import PAGES
from kvboost.server.settings import MAX_OPEN_BYTES, Settings
from kvboost.server.wire import APIError, failure_event

PUBLIC_PATHS = (*PAGES, "/health", "/openapi.json")  # GET needs no key


def guarded(
    app: ASGIApp, settings: Settings, count: Callable[[str, int], object] | None = None
) -> ASGIApp:
    """Wrap an application in `Guard`, in CORS middleware if it is configured, and in the log."""
    app = Guard(app, settings)
    if origins := settings.cors_origins:
        app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
    return RequestLog(app, count)


class _Response:
    """Sends one response, and knows how an error can still be reported in it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, timeout: float) -> None:
        self._scope, self._receive, self._send, self._timeout = scope, receive, send, timeout
        self._has_started = self._is_open_stream = False
        self._events_sent = 0

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = Headers(raw=message["headers"]).get("content-type", "")
            self._has_started, self._is_open_stream = True, kind.startswith("text/event-stream")
        elif not message.get("more_body"):
            self._is_open_stream = False
        elif self._is_open_stream:
            self._events_sent += message["body"].count(b"\n\n")
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except TimeoutError:
            self._is_open_stream = False
            raise APIError("the client has stopped reading", 408, "client_not_reading") from None

    async def fail(self, refusal: APIError) -> None:
        path = self._scope["path"]
        if not self._has_started:
            await refusal.response(path)(self._scope, self._receive, self._send)
        elif self._is_open_stream:
            event = failure_event(refusal, path, self._events_sent).encode()
            await self._send({"type": "http.response.body", "body": event})
        else:
            refusal.record()


class Guard:
    """ASGI middleware that checks a request, and turns any failure into an error response."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._body_bytes = Allowance(max(MAX_OPEN_BYTES, 2 * settings.max_body_bytes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        response = _Response(scope, receive, send, self._settings.client_timeout)
        try:
            await self._serve(scope, receive, response.send)
        except asyncio.CancelledError:  # by the server, when the time to drain has run out
            await response.fail(APIError("the server is shutting down", 503, "shutting_down"))
        except Exception as error:
            await response.fail(APIError.of(error))
        return None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate, read the body, and run the route until it ends or the client leaves."""
        headers = Headers(scope=scope)
        is_public = scope["method"] in ("GET", "HEAD") and scope["path"] in PUBLIC_PATHS
        caller = identify(headers, self._settings, needs_key=not is_public)
        current_request().key = caller.name
        scope.setdefault("state", {})["caller"] = caller
        # `curl -d` sends a form type.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        with caller.cleanup:
            caller.cleanup.callback(caller.has_ended.set)
            if (body := await self._read_body(headers, receive, caller)) is None:
                return
            inbox: asyncio.Queue[Message] = asyncio.Queue()
            inbox.put_nowait({"type": "http.request", "body": body})
            work = asyncio.ensure_future(self._app(scope, inbox.get, send))
            disconnect = asyncio.ensure_future(receive())  # the only event after the body
            try:
                await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                disconnect.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _read_body(self, headers: Headers, receive: Receive, caller: Caller) -> bytes | None:
        """Read the body, and count it against its key. Return None if the client disconnected."""
        body, limit = bytearray(), self._settings.max_body_bytes
        declared, more, held = int(headers.get("content-length", 0)), True, 0
        while more and max(declared, len(body)) <= limit:
            try:
                async with asyncio.timeout(self._settings.client_timeout):
                    message = await receive()
            except TimeoutError:
                raise APIError("the rest of the body did not arrive", 408) from None
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > held:  # taken in growing steps, so that tiny pieces cost little
                more_bytes = (2 if more else 1) * len(body) - held
                self._body_bytes.take(caller, more_bytes)
                held += more_bytes
        if max(declared, len(body)) > limit:
            raise APIError(f"the body is larger than the limit of {limit:,} bytes", 413)
        return bytes(body)
