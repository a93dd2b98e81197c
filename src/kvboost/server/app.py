"""Builds the FastAPI application from the routes and the guard, and runs it with uvicorn."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from kvboost.api import KVBoost
from kvboost.chat.protocols.fields import first_problem
from kvboost.server.guard import guarded
from kvboost.server.routes import (
    adapters,
    anthropic,
    chat,
    completions,
    dashboard,
    openai,
    operator,
    responses,
    tgi,
)
from kvboost.server.service import Service
from kvboost.server.settings import Settings
from kvboost.server.wire import APIError

PROTOCOLS = chat, completions, responses, anthropic, openai, tgi


def create_app(engine: KVBoost, settings: Settings) -> FastAPI:
    """Build the application. Its shutdown closes the engine, which flushes pending cache writes."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(engine.close)

    # FastAPI's built-in docs pages load scripts from another host.
    app = FastAPI(title="KVBoost", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.service = Service(engine, settings)
    for routes in (*PROTOCOLS, operator, adapters, dashboard):
        app.include_router(routes.router)
    app.add_exception_handler(RequestValidationError, _validation_error)
    app.add_exception_handler(HTTPException, _http_error)
    app.add_middleware(guarded, settings=settings)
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


def serve(engine: KVBoost, settings: Settings, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, then give running requests `drain_seconds` to finish."""
    config = uvicorn.Config(
        create_app(engine, settings),
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # outlasts clients' keep-alive, so none reuses a closed socket
        timeout_graceful_shutdown=settings.drain_seconds,
        ws="none",
    )
    uvicorn.Server(config).run([listener])


async def _validation_error(request: Request, error: Any) -> Response:
    problems = error.errors()
    if problems[0]["type"] == "json_invalid":
        refusal = APIError(f"the body is not JSON: {problems[0]['ctx']['error']}")
    else:
        refusal = APIError.of(first_problem(problems, skipped_steps=1))
    return refusal.response(request.scope["path"])


async def _http_error(request: Request, error: Any) -> Response:
    """Return a routing error, such as a 404 or 405, in the error format of the path's protocol."""
    response = APIError(str(error.detail), error.status_code).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response
