"""What every request passes through: access, limits, and the end of its work if it leaves."""

import asyncio

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvboost.checks import DEEPEST_JSON, nests_too_deeply
from kvboost.server.access import identify
from kvboost.server.routes.dashboard import PAGES
from kvboost.server.settings import Settings
from kvboost.server.wire import Refusal

OPEN = (*PAGES, "/health", "/openapi.json")  # to GET without a key


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    app = Guard(app, settings)
    if origins := settings.cors_origins:
        return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
    return app


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = False

        async def sending(message: Message) -> None:
            nonlocal began
            began = True
            await send(message)

        try:
            await self._serve(scope, receive, sending)
        except Exception as error:
            refusal = Refusal.of(error)
            if not began:
                await refusal.response(scope["path"])(scope, receive, send)
        return None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_open = scope["method"] in ("GET", "HEAD") and scope["path"] in OPEN
        caller = identify(headers, self._settings, needs_key=not is_open)
        if (body := await self._body(headers, receive)) is None:
            return
        scope.setdefault("state", {})["caller"] = caller
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` says otherwise
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        with caller.on_leaving:
            work = asyncio.ensure_future(self._app(scope, inbox.get, send))
            leaving = asyncio.ensure_future(receive())  # nothing else can follow the body
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                leaving.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left."""
        body, most = bytearray(), self._settings.max_body_bytes
        announced, more = int(headers.get("content-length", 0)), True
        while more and max(announced, len(body)) <= most:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(announced, len(body)) > most:
            raise Refusal(f"the body is larger than the limit of {most:,} bytes", 413)
        if b"\0" in body:  # which is how UTF-16 looks, and would slip past the next check
            raise Refusal("the body must be JSON in UTF-8")
        if nests_too_deeply(bytes(body)):
            raise Refusal(f"the body nests more than {DEEPEST_JSON} deep")
        return bytes(body)
