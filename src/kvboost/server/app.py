"""Builds the FastAPI application from the routes and the guard, and runs it with uvicorn."""

import asyncio
import gc
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from kvboost.api import KVBoost
from kvboost.server.guard import guarded
from kvboost.server.request_log import log
from kvboost.server.routes import (
    adapters,
    anthropic,
    chat,
    completions,
    dashboard,
    embeddings,
    openai,
    operator,
    responses,
    tgi,
    tokenize,
)
from kvboost.server.service import Service
from kvboost.server.settings import Settings
from kvboost.server.wire import APIError

if TYPE_CHECKING:
    from kvboost.server.embedder import Embedder

PROTOCOLS = chat, completions, responses, anthropic, openai, embeddings, tgi, tokenize
CLOSE_POLL_SECONDS = 5  # between checks that the engine has not stalled while closing
SWITCH_SECONDS = 0.0005


def create_app(engine: KVBoost, settings: Settings) -> FastAPI:
    """Build the application. Its shutdown closes the engine, which flushes pending cache writes."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        closing = asyncio.ensure_future(asyncio.to_thread(engine.close))
        while not (await asyncio.wait([closing], timeout=CLOSE_POLL_SECONDS))[0]:
            if service.problem:  # the step that it waits for will never end
                log.error("exiting without closing the engine: %s", service.problem)
                os._exit(1)
        closing.result()

    # FastAPI's built-in docs pages load scripts from another host.
    app = FastAPI(title="KVBoost", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.service = service = Service(engine, settings, _load_embedder(engine, settings))
    app.state.paths = set()
    for routes in (*PROTOCOLS, operator, adapters, dashboard):
        app.include_router(routes.router)
        app.state.paths |= {getattr(route, "path", "") for route in routes.router.routes}
    app.add_exception_handler(HTTPException, _http_error)
    app.add_middleware(guarded, settings=settings, count=service.metrics.count)
    return app


def loaded(load: Callable[[], KVBoost], settings: Settings) -> KVBoost:
    """Load the engine and its adapters in a temporary thread.

    That thread's OpenMP workers exit with it, so they cannot slow the engine thread.
    """
    with ThreadPoolExecutor(1) as loader:
        engine = loader.submit(load).result()
        for name, path in settings.adapters.items():
            loader.submit(engine.load_adapter, name, path).result()
    return engine


def serve(
    app: FastAPI, settings: Settings, listener: socket.socket, tls: Mapping[str, Any]
) -> None:
    """Serve until SIGTERM or Ctrl-C, then give running requests `drain_seconds` to finish.

    `tls` has uvicorn's `ssl_*` options.
    """
    # A step takes the GIL back many times. By default, each time could cost 5 ms while a thread
    # parses a request.
    sys.setswitchinterval(SWITCH_SECONDS)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a socket with unread data could never be closed
        milliseconds = min(2**31 - 1, round(2000 * settings.client_timeout))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    config = uvicorn.Config(
        app,
        log_level="critical" if settings.log_level == "critical" else "error",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # outlasts clients' keep-alive, so none reuses a closed socket
        timeout_graceful_shutdown=settings.drain_seconds,
        ws="none",
        **tls,
    )
    gc.freeze()  # a full collection over the libraries' objects would stop every thread for 0.3 s
    try:
        uvicorn.Server(config).run([listener])
    finally:
        gc.unfreeze()


def _load_embedder(engine: KVBoost, settings: Settings) -> "Embedder | None":
    if not (name := settings.embedding_model):
        return None
    from kvboost.server.embedder import Embedder

    with ThreadPoolExecutor(1) as loader:  # as in `loaded`
        return loader.submit(Embedder, name, str(engine.device), engine.options).result()


async def _http_error(request: Request, error: Any) -> Response:
    """Return a routing error, such as a 404 or 405, in the error format of the path's protocol."""
    response = APIError(str(error.detail), error.status_code).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response
