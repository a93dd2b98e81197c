"""`kvboost serve`."""

import logging
import os
import secrets
import socket
from pathlib import Path
from typing import Annotated

import typer

from kvboost import checks
from kvboost.cli.engines import load_engine
from kvboost.cli.flags import Given, Model, with_flags
from kvboost.cli.terminal import err, printable
from kvboost.errors import OptionError
from kvboost.extras import require_extra
from kvboost.options import DEFAULT_MODEL, GenerationMode, Options
from kvboost.server.settings import Settings, served_name

Many = list[str] | None


@with_flags(options=Options)
def serve(
    options: Given,
    model: Model = DEFAULT_MODEL,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs keys.")] = Settings.host,
    api_key: Annotated[
        Many, typer.Option(envvar="KVBOOST_API_KEYS", help="Each has its own namespace.")
    ] = None,
    admin_key: Annotated[
        Many, typer.Option(envvar="KVBOOST_ADMIN_KEYS", help="Also sees and clears all.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve any address without keys.")
    ] = False,
    allowed_host: Annotated[Many, typer.Option(help="A keyless server's other name.")] = None,
    cors_origin: Annotated[Many, typer.Option(help="A site whose pages may call it.")] = None,
    cache_mode: Annotated[
        GenerationMode, typer.Option(help="Of requests that do not say.")
    ] = Settings.cache_mode,
    max_body_bytes: Annotated[str, typer.Option(help="Of a request.")] = "8MiB",
    max_queue: Annotated[
        int, typer.Option(min=1, help="Replies, running or waiting.")
    ] = Settings.max_queue,
    drain_seconds: Annotated[
        int, typer.Option(min=1, help="For requests to finish after SIGTERM.")
    ] = Settings.drain_seconds,
    replicas: Annotated[int, typer.Option(min=1, max=256, help="Above 1, on Ray Serve.")] = 1,
    adapter: Annotated[Many, typer.Option(help="NAME=PATH of a LoRA adapter to load.")] = None,
    adapter_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Its folders are adapters to load later."),
    ] = None,
) -> None:
    """Serve OpenAI, Anthropic and Text Generation Inference clients, and a dashboard.

    --api-key, --admin-key, --allowed-host, --cors-origin and --adapter repeat.
    """
    settings = Settings(
        model=served_name(model),
        host=host,
        api_keys=tuple(api_key or ()),
        admin_keys=tuple(admin_key or ()),
        allow_anonymous=allow_anonymous,
        allowed_hosts=tuple(allowed_host or ()),
        cors_origins=tuple(each.rstrip("/") for each in cors_origin or ()),
        cache_mode=cache_mode,
        max_body_bytes=checks.checked("--max-body-bytes", max_body_bytes, checks.size),
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        adapters=dict(map(_named_path, adapter or ())),
        adapter_dir=adapter_dir,
    )
    require_extra("server", "serving")
    if replicas > 1:
        require_extra("cluster", "--replicas")
    resolved = Options.resolve(options)
    with _listener(host, port) as listener:
        port = listener.getsockname()[1]
        if replicas == 1:
            from kvboost.server import app

            engine = app.loaded(lambda: load_engine(model, options), settings)
            _announce(settings, port)
            app.serve(engine, settings, listener)
            return
    # Ray reads these as it is imported. Without the second it listens on every address. Serve's
    # replicas do so in any case, and then need the token.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    from kvboost.cluster import serve_locally

    serve_locally(model, resolved, settings, replicas, port, lambda: _announce(settings, port))


def _announce(settings: Settings, port: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kvboost").setLevel(logging.INFO)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    err.print(printable(f"Serving {settings.model} at http://{host}:{port}"), soft_wrap=True)


def _named_path(given: str) -> tuple[str, str]:
    name, _, path = given.partition("=")
    if not name or not path or "/" in name:
        raise OptionError(f"--adapter must be NAME=PATH, with no / in the name, not {given!r}")
    return name, path


def _listener(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port is refused at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise OptionError(f"cannot listen on {host!r}, port {port}: {error}") from None
    # asyncio sets this only on sockets of its own making. Without it, an event can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
