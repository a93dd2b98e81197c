"""The Ray Serve application: a gateway in front of replicas."""

import json
import logging
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from threading import Event
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from kvboost import checks
from kvboost.cluster.gateway import Gateway
from kvboost.cluster.replica import Replica
from kvboost.containers import cores_allowed
from kvboost.errors import ModelError, OptionError
from kvboost.option_fields import variable_of
from kvboost.options import DEFAULT_MODEL, Options
from kvboost.server.listener import listen
from kvboost.server.settings import Settings, served_name

HEALTH_CHECK_SECONDS = 2
TARGET_ONGOING_REQUESTS = 8  # per replica, when autoscaling
ROUTING: Any = {"request_router_class": "kvboost.cluster.router.TextRouter"}
TEXT_ARGUMENTS = "api_keys", "admin_keys", "model", "served_model_name"
QUIET: Any = {"enable_access_log": False, "log_level": "WARNING"}


def application(arguments: Mapping[str, Any]) -> Any:
    """Build the application for `serve run kvboost.cluster:application model=M replicas=2`.

    See docs/scaling.md for the arguments.
    """
    values = {name: _parse_argument(name, value) for name, value in arguments.items()}
    model = str(values.pop("model", DEFAULT_MODEL))
    min_replicas = checks.checked("replicas", values.pop("replicas", 1), checks.integer(1))
    max_replicas = checks.checked(
        "max_replicas", values.pop("max_replicas", min_replicas), checks.integer(min_replicas)
    )
    resources: Any = {name: values.pop(name) for name in ("num_cpus", "num_gpus") if name in values}
    server_values = {
        field.name: values.pop(field.name) for field in fields(Settings) if field.name in values
    }
    for name in ("api_keys", "admin_keys"):
        server_values.setdefault(name, os.environ.get(variable_of(name), ""))
    name = values.pop("served_model_name", None) or served_name(model)
    settings = Settings.from_arguments({"model": name, "host": "0.0.0.0"} | server_values)
    return _bind_deployments(
        model, Options.resolve(values), settings, range(min_replicas, max_replicas + 1), resources
    )


def serve_locally(
    model: str,
    options: Options,
    settings: Settings,
    replicas: int,
    port: int,
    ready: Callable[[], object],
) -> None:
    """Serve on a private local Ray instance until SIGTERM or Ctrl-C."""
    from kvboost.cache.memory import default_budget
    from kvboost.kernels.devices import best_device
    from kvboost.model import load_tokenizer

    load_tokenizer(model, options)  # a wrong model name fails before Ray starts
    device, overrides = best_device(options.device), asdict(options)
    cores = min([os.cpu_count() or 1, *cores_allowed()])
    resources = {"num_cpus": max(1, cores // replicas)}
    if device.type == "cuda":
        resources["num_gpus"] = options.tensor_parallel
    else:  # the replicas share the machine's memory
        overrides["max_cache_bytes"] = options.max_cache_bytes or default_budget(device) // replicas
    model = str(Path(model).resolve()) if Path(model).exists() else model
    local: Any = {
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
        "log_to_driver": False,
    }
    with listen(settings.host, port):  # or Ray might take the port
        ray.init("local", num_cpus=max(cores, replicas), logging_level=logging.ERROR, **local)
    stopped = Event()
    try:
        if resources.get("num_gpus", 0) * replicas > ray.cluster_resources().get("GPU", 0):
            raise OptionError(f"{replicas} replicas need more GPUs than this machine has")
        serve.start(http_options={"host": settings.host, "port": port}, logging_config=QUIET)
        try:
            serve.run(
                _bind_deployments(
                    model, Options(**overrides), settings, range(replicas, replicas + 1), resources
                )
            )
        except RuntimeError as error:
            raise ModelError(
                f"the replicas did not start: {str(error).strip().splitlines()[-1]}"
            ) from None
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopped.set())
        ready()
        stopped.wait()
    finally:
        serve.shutdown()
        ray.shutdown()


def _bind_deployments(
    model: str, options: Options, settings: Settings, counts: range, resources: Mapping[str, Any]
) -> Any:
    """Bind the gateway to its replicas. If `counts` has several values, they autoscale."""
    scaling: dict[str, Any] = {"num_replicas": counts[0]}
    if len(counts) > 1:
        limits = {"min_replicas": counts[0], "max_replicas": counts[-1]}
        scaling = {
            "autoscaling_config": limits | {"target_ongoing_requests": TARGET_ONGOING_REQUESTS}
        }
    shared = {"graceful_shutdown_timeout_s": settings.drain_seconds, "logging_config": QUIET}
    replica = serve.deployment(Replica).options(
        max_ongoing_requests=2 * settings.max_queue,  # a replica itself sends the 429
        health_check_period_s=HEALTH_CHECK_SECONDS,
        ray_actor_options=dict(resources),
        request_router_config=RequestRouterConfig(**ROUTING),
        **scaling,
        **shared,
    )
    gateway = serve.deployment(Gateway).options(
        max_ongoing_requests=4 * settings.max_queue * counts[-1],
        ray_actor_options={"num_cpus": 0},
        **shared,
    )
    return gateway.bind(replica.bind(model, asdict(options), settings), settings)


def _parse_argument(name: str, value: Any) -> Any:
    """Parse a value as JSON if possible, because `serve run` passes every value as text.

    A key or a name stays as it is written, even if it reads as a number, such as `12e3456`.
    """
    with suppress(TypeError, ValueError):
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
        if name not in TEXT_ARGUMENTS or isinstance(parsed, list | str):
            return parsed
    return value
