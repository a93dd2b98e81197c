"""Middleware for every request: authentication, body limits, and abort on client disconnect."""

import asyncio

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvboost.checks import MAX_JSON_DEPTH, nests_too_deeply
from kvboost.server.access import identify
from kvboost.server.routes.dashboard import PAGES
from kvboost.server.settings import Settings
from kvboost.server.wire import APIError

PUBLIC_PATHS = (*PAGES, "/health", "/openapi.json")  # GET needs no key


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Wrap an application in `Guard`, and in CORS middleware if origins are configured."""
    app = Guard(app, settings)
    if origins := settings.cors_origins:
        return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
    return app


class Guard:
    """ASGI middleware that checks a request, and turns any failure into an error response."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        response_started = False

        async def tracking_send(message: Message) -> None:
            nonlocal response_started
            response_started = True
            await send(message)

        try:
            await self._serve(scope, receive, tracking_send)
        except Exception as error:
            refusal = APIError.of(error)
            if not response_started:
                await refusal.response(scope["path"])(scope, receive, send)
        return None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate, read the body, and run the route until it ends or the client leaves."""
        headers = Headers(scope=scope)
        is_public = scope["method"] in ("GET", "HEAD") and scope["path"] in PUBLIC_PATHS
        caller = identify(headers, self._settings, needs_key=not is_public)
        if (body := await self._read_body(headers, receive)) is None:
            return
        scope.setdefault("state", {})["caller"] = caller
        MutableHeaders(scope=scope)["content-type"] = (
            "application/json"  # `curl -d` sends a form type
        )
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        with caller.cleanup:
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

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """Read and validate the body. Return None if the client disconnected."""
        body, limit = bytearray(), self._settings.max_body_bytes
        declared, more = int(headers.get("content-length", 0)), True
        while more and max(declared, len(body)) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > limit:
            raise APIError(f"the body is larger than the limit of {limit:,} bytes", 413)
        if b"\0" in body:  # UTF-16 has NUL bytes, and would evade the nesting check
            raise APIError("the body must be JSON in UTF-8")
        if nests_too_deeply(bytes(body)):
            raise APIError(f"the body nests more than {MAX_JSON_DEPTH} deep")
        return bytes(body)
