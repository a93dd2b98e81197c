"""`kvboost serve`: starts the HTTP server, as one process or as replicas on Ray Serve."""

import os
import secrets
import ssl
from pathlib import Path
from typing import Annotated, Any

import typer

from kvboost import checks
from kvboost.cli.config import Config
from kvboost.cli.engines import healing_by_default, load_engine
from kvboost.cli.flags import FlagValues, Model, Repeated, with_flags
from kvboost.cli.terminal import err, one_line
from kvboost.errors import OptionError
from kvboost.extras import require_extra
from kvboost.options import DEFAULT_MODEL, GenerationMode, Options
from kvboost.server.listener import listen
from kvboost.server.settings import LOG_LEVELS, Settings, served_name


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
            help="Maximum number of sequences running or waiting. Further requests get HTTP 429, "
            "but each API key may always use an equal share.",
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
    embedding_model: Annotated[
        str | None, typer.Option(help="sentence-transformers model to serve at /v1/embeddings.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="Model name that clients see. Default: the --model name.")
    ] = None,
    client_timeout: Annotated[
        float,
        typer.Option(help="Seconds after which a client that sends or reads nothing is dropped."),
    ] = Settings.client_timeout,
    stall_seconds: Annotated[
        float, typer.Option(help="Seconds that one step may take before /health fails.")
    ] = Settings.stall_seconds,
    log_level: Annotated[
        str, typer.Option(help=f"Lowest level that is logged: {', '.join(LOG_LEVELS)}.")
    ] = Settings.log_level,
    ssl_certfile: Annotated[
        str | None, typer.Option(help="TLS certificate file. With it, the server speaks HTTPS.")
    ] = None,
    ssl_keyfile: Annotated[str | None, typer.Option(help="File of the TLS private key.")] = None,
    ssl_keyfile_password: Annotated[
        str | None,
        typer.Option(
            envvar="KVBOOST_SSL_KEYFILE_PASSWORD", help="Password of the TLS private key."
        ),
    ] = None,
    ssl_ca_certs: Annotated[
        str | None, typer.Option(help="File of the authorities that sign clients' certificates.")
    ] = None,
    ssl_cert_reqs: Annotated[
        int,
        typer.Option(min=0, max=2, help="Client certificates: 0 none, 1 optional or 2 required."),
    ] = 0,
    config: Config = None,
) -> None:
    """Start an OpenAI-compatible HTTP server.

    It also serves the Anthropic Messages and Text Generation Inference APIs, Prometheus metrics,
    and a dashboard.
    """
    settings = Settings(
        model=served_model_name or served_name(model),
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
        embedding_model=embedding_model,
        client_timeout=checks.checked("--client-timeout", client_timeout, checks.seconds),
        stall_seconds=checks.checked("--stall-seconds", stall_seconds, checks.seconds),
        log_level=checks.checked("--log-level", log_level.lower(), checks.one_of(LOG_LEVELS)),
    )
    tls = _tls_options(ssl_certfile, ssl_keyfile, ssl_keyfile_password, ssl_ca_certs, ssl_cert_reqs)
    if tls and replicas > 1:
        raise OptionError("TLS cannot be used with --replicas; put a proxy in front of the server")
    require_extra("server", "serving")
    from kvboost.server.request_log import configure_logging

    if embedding_model:
        require_extra("embeddings", "--embedding-model")
    if replicas > 1:
        require_extra("cluster", "--replicas")
    resolved = Options.resolve(options := healing_by_default(options))
    with listen(host, port) as listener:
        port = listener.getsockname()[1]
        if replicas == 1:
            from kvboost.server import app

            configure_logging(settings.log_level)
            engine = app.loaded(lambda: load_engine(model, options), settings)
            application = app.create_app(engine, settings)
            _announce(settings, port, "https" if tls else "http")
            app.serve(application, settings, listener, tls)
            return
    # Ray reads these at import. Without the second variable it listens on every address. Serve's
    # replicas do that regardless, so they are protected by an auth token.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    from kvboost.cluster import serve_locally

    serve_locally(model, resolved, settings, replicas, port, lambda: _announce(settings, port))


def _announce(settings: Settings, port: int, scheme: str = "http") -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    err.print(one_line(f"Serving {settings.model} at {scheme}://{host}:{port}"), soft_wrap=True)


def _tls_options(
    certificate: str | None, key: str | None, password: str | None, ca: str | None, required: int
) -> dict[str, Any]:
    """Return uvicorn's TLS options, having checked the files before the model loads."""
    if not certificate:
        if key or ca or required:
            raise OptionError("the --ssl options need --ssl-certfile")
        return {}
    if required and not ca:
        raise OptionError("--ssl-cert-reqs needs --ssl-ca-certs")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password or "")
        if ca:
            context.load_verify_locations(ca)
    except OSError as error:
        raise OptionError(f"the files of the --ssl options cannot be used: {error}") from None
    names = "certfile", "keyfile", "keyfile_password", "ca_certs", "cert_reqs"
    values = certificate, key, password, ca, required
    return {f"ssl_{name}": value for name, value in zip(names, values, strict=True)}


def _parse_adapter(value: str) -> tuple[str, str]:
    name, _, path = value.partition("=")
    if not name or not path or "/" in name:
        raise OptionError(f"--adapter must be NAME=PATH, with no / in the name, not {value!r}")
    return name, path
