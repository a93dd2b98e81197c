"""`kvboost serve`: starts the HTTP server, as one process or as replicas on Ray Serve."""

import logging
import os
import secrets
import socket
from pathlib import Path
from typing import Annotated

import typer

from kvboost import checks
from kvboost.cli.engines import healing_by_default, load_engine
from kvboost.cli.flags import FlagValues, Model, with_flags
from kvboost.cli.terminal import err, printable
from kvboost.errors import OptionError
from kvboost.extras import require_extra
from kvboost.options import DEFAULT_MODEL, GenerationMode, Options
from kvboost.server.settings import Settings, served_name

Repeated = list[str] | None


@with_flags(options=Options)
def serve(
    options: FlagValues,
    model: Model = DEFAULT_MODEL,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on. 0 picks a free port.")
    ] = 8000,
    host: Annotated[
        str,
        typer.Option(
            help="Address to listen on. A non-loopback address needs --api-key or "
            "--allow-anonymous."
        ),
    ] = Settings.host,
    api_key: Annotated[
        Repeated,
        typer.Option(
            envvar="KVBOOST_API_KEYS",
            help="API key that clients must send. Each key has its own cache namespace. "
            "Repeatable.",
        ),
    ] = None,
    admin_key: Annotated[
        Repeated,
        typer.Option(
            envvar="KVBOOST_ADMIN_KEYS",
            help="API key that may also read stats and metrics, pin text, clear the cache and "
            "load adapters. Repeatable.",
        ),
    ] = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option(
            "--allow-anonymous", help="Allow serving on a non-loopback address without API keys."
        ),
    ] = False,
    allowed_host: Annotated[
        Repeated,
        typer.Option(
            help="Extra host name accepted in the Host header by a server without API keys. "
            "Repeatable."
        ),
    ] = None,
    cors_origin: Annotated[
        Repeated,
        typer.Option(help="Origin whose web pages may call the server (CORS). Repeatable."),
    ] = None,
    cache_mode: Annotated[
        GenerationMode, typer.Option(help="Cache mode for requests that do not set `cache_mode`.")
    ] = Settings.cache_mode,
    max_body_bytes: Annotated[str, typer.Option(help="Maximum size of a request body.")] = "8MiB",
    max_queue: Annotated[
        int,
        typer.Option(
            min=1,
            help="Maximum number of sequences running or waiting. Further requests get HTTP 429.",
        ),
    ] = Settings.max_queue,
    drain_seconds: Annotated[
        int, typer.Option(min=1, help="Seconds that running requests get to finish after SIGTERM.")
    ] = Settings.drain_seconds,
    replicas: Annotated[
        int,
        typer.Option(
            min=1,
            max=256,
            help="Number of engine replicas. More than 1 runs on Ray Serve with cache-aware "
            "routing.",
        ),
    ] = 1,
    adapter: Annotated[
        Repeated, typer.Option(help="LoRA adapter to load at startup, as NAME=PATH. Repeatable.")
    ] = None,
    adapter_dir: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="Folder whose subfolders are LoRA adapters that an admin may load at run time.",
        ),
    ] = None,
) -> None:
    """Start an OpenAI-compatible HTTP server.

    It also serves the Anthropic Messages and Text Generation Inference APIs, Prometheus metrics,
    and a dashboard.
    """
    settings = Settings(
        model=served_name(model),
        host=host,
        api_keys=tuple(api_key or ()),
        admin_keys=tuple(admin_key or ()),
        allow_anonymous=allow_anonymous,
        allowed_hosts=tuple(allowed_host or ()),
        cors_origins=tuple(origin.rstrip("/") for origin in cors_origin or ()),
        cache_mode=cache_mode,
        max_body_bytes=checks.checked("--max-body-bytes", max_body_bytes, checks.size),
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        adapters=dict(map(_parse_adapter, adapter or ())),
        adapter_dir=adapter_dir,
    )
    require_extra("server", "serving")
    if replicas > 1:
        require_extra("cluster", "--replicas")
    resolved = Options.resolve(options := healing_by_default(options))
    with _listen(host, port) as listener:
        port = listener.getsockname()[1]
        if replicas == 1:
            from kvboost.server import app

            engine = app.loaded(lambda: load_engine(model, options), settings)
            _announce(settings, port)
            app.serve(engine, settings, listener)
            return
    # Ray reads these at import. Without the second variable it listens on every address. Serve's
    # replicas do that regardless, so they are protected by an auth token.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    from kvboost.cluster import serve_locally

    serve_locally(model, resolved, settings, replicas, port, lambda: _announce(settings, port))


def _announce(settings: Settings, port: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kvboost").setLevel(logging.INFO)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    err.print(printable(f"Serving {settings.model} at http://{host}:{port}"), soft_wrap=True)


def _parse_adapter(value: str) -> tuple[str, str]:
    name, _, path = value.partition("=")
    if not name or not path or "/" in name:
        raise OptionError(f"--adapter must be NAME=PATH, with no / in the name, not {value!r}")
    return name, path


def _listen(host: str, port: int) -> socket.socket:
    """Bind the socket before the model loads, so that a port in use fails at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise OptionError(f"cannot listen on {host!r}, port {port}: {error}") from None
    # asyncio sets this only on sockets that it creates. Without it, an event can be 40 ms late.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
