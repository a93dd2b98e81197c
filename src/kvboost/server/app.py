"""Puts the routes behind the guard, and serves them."""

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
from kvboost.server.wire import Refusal

PROTOCOLS = chat, completions, responses, anthropic, openai, tgi


def create_app(engine: KVBoost, settings: Settings) -> FastAPI:
    """The engine is closed with the application, which finishes the cache's writes."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(engine.close)

    # FastAPI's own pages of docs load scripts from another host.
    app = FastAPI(title="KVBoost", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.service = Service(engine, settings)
    for routes in (*PROTOCOLS, operator, adapters, dashboard):
        app.include_router(routes.router)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _unrouted)
    app.add_middleware(guarded, settings=settings)
    return app


def loaded(load: Callable[[], KVBoost], settings: Settings) -> KVBoost:
    """The OpenMP team of the thread that loads ends with it, and cannot slow the one that runs."""
    with ThreadPoolExecutor(1) as loader:
        engine = loader.submit(load).result()
        for name, path in settings.adapters.items():
            loader.submit(engine.load_adapter, name, path).result()
    return engine


def serve(engine: KVBoost, settings: Settings, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, after which running requests get `drain_seconds` to finish."""
    config = uvicorn.Config(
        create_app(engine, settings),
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep theirs, or one would meet a closed socket
        timeout_graceful_shutdown=settings.drain_seconds,
        ws="none",
    )
    uvicorn.Server(config).run([listener])


async def _invalid(request: Request, error: Any) -> Response:
    """Of the ways in which a union failed, the one that got furthest says most."""
    worst = max(error.errors(), key=lambda each: len(each["loc"]))
    if worst["type"] == "json_invalid":
        message = f"the body is not JSON: {worst['ctx']['error']}"
    else:
        steps = [str(step)[:40] for step in worst["loc"][1:] if "[" not in str(step)]
        message = f"{'.'.join(steps) or 'the body'}: {worst['msg']}"
    return Refusal(message).response(request.scope["path"])


async def _unrouted(request: Request, error: Any) -> Response:
    response = Refusal(str(error.detail), error.status_code).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response
