"""A replica: one engine and its HTTP application, called by the gateway instead of a socket."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Message, Scope

from kvboost.errors import ClosedError
from kvboost.server.settings import Settings


@dataclass(frozen=True)
class Forwarded:
    """An HTTP request that the gateway forwards to a replica."""

    scope: Scope
    body: bytes
    marks: list[int]  # for the router
    tenant: str | None = None
    stored: dict[str, str] = field(default_factory=dict)  # the stored responses that it refers to


class Replica:
    """The Ray Serve deployment that runs one engine."""

    def __init__(self, model: str, options: dict[str, Any], settings: Settings) -> None:
        from kvboost.api import KVBoost
        from kvboost.server.app import create_app, loaded
        from kvboost.server.request_log import configure_logging

        configure_logging(settings.log_level)
        self._engine = loaded(lambda: KVBoost.from_pretrained(model, **options), settings)
        self._app = create_app(self._engine, settings)
        self._slots = self._engine.cache_stats()["total_slots"]

    async def answer(self, request: Forwarded) -> AsyncIterator[Message]:
        """Yield the response's ASGI messages. If the caller cancels, the request is aborted."""
        self._app.state.service.responses.put(request.tenant, request.stored)
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Any] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": request.body})
        work = asyncio.ensure_future(self._app(dict(request.scope), inbox.get, outbox.put))
        work.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                yield message
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    async def answer_buffered(self, request: Forwarded) -> tuple[Message, bytes]:
        """Return the response's start message and its complete body."""
        start, *rest = [message async for message in self.answer(request)]
        return start, b"".join(message["body"] for message in rest)

    async def stored(self, tenant: str | None, ids: list[str]) -> dict[str, str]:
        """Return those of the responses and output items that this replica has stored."""
        return dict(self._app.state.service.responses.texts(tenant, ids))

    async def check_health(self) -> None:
        if problem := self._app.state.service.problem:
            raise ClosedError(problem)

    async def record_routing_stats(self) -> dict[str, int]:
        return {"cache_tokens": self._slots}

    def __del__(self) -> None:
        if engine := getattr(self, "_engine", None):
            engine.close()
