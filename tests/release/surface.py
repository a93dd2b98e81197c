"""Lists the public interface, one fact to a line.

`python -m tests.release.surface >> tests/release/surface.txt` adds what is new, at a release.
"""

import inspect
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
import typer
from prometheus_client.parser import text_string_to_metric_families

import kvboost
from kvboost.cli import app
from kvboost.options import Generation, Options
from tests.models import byte_tokenizer, text, tiny_model
from tests.server.hosts import hosted

RELEASED = Path(__file__).with_suffix(".txt")
PROTOCOLS = "__enter__", "__exit__", "__iter__", "__next__", "__aenter__", "__aexit__", "__aiter__"
# Callers are handed streams and never build them, so only these members are public.
STREAM_MEMBERS = "result", "close", *PROTOCOLS


def current_surface():
    with TemporaryDirectory() as folder:
        options = {"disk_cache_dir": folder, "max_host_bytes": "1MB", "max_cache_bytes": "1MB"}
        with kvboost.KVBoost(tiny_model(), byte_tokenizer(), **options) as engine:
            parts = _names(), _options(), _engine(engine), _server(engine)
            facts = {fact for part in parts for fact in part}
    return facts | set(_commands(typer.main.get_command(app), "kvboost"))


def _names():
    yield "import kvboost.cluster:application"
    for name in kvboost.__all__:
        value = getattr(kvboost, name)
        yield f"import kvboost:{name}"
        yield f"import {value.__module__}:{name}"
        yield from _members(name, value) if inspect.isclass(value) else _parameters(name, value)


def _members(name, kind):
    if issubclass(kind, Enum):
        yield from (f"enum {name}.{each.name} = {each.value}" for each in kind)
        return
    if issubclass(kind, Exception):
        yield from (f"error {name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        return
    if is_dataclass(kind):
        yield from (f"field {name}.{each.name} at {n}" for n, each in enumerate(fields(kind)))
    is_stream = name.endswith("Stream")
    for member, value in inspect.getmembers(kind):
        is_public = not member.startswith("_") or member in PROTOCOLS
        if member in STREAM_MEMBERS if is_stream else is_public:
            yield f"member {name}.{member}"
            if inspect.isroutine(value) and member not in PROTOCOLS:
                yield from _parameters(f"{name}.{member}", value)
    if name == "KVBoost":
        yield from _parameters(name, kind)


def _parameters(name, function):
    if inspect.iscoroutinefunction(function):
        yield f"coroutine {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"parameter {name}: any {each.kind.description}"
        elif each.name != "self":
            where = "by keyword" if each.kind is each.KEYWORD_ONLY else f"at {place}"
            default = "" if each.default is each.empty else f" = {each.default}"
            yield f"parameter {name}: {each.name} {where}{default}"


def _options():
    for each in fields(Options):
        yield f"option {each.name} = {each.default}"
    for each in fields(Generation):
        yield f"keyword {each.name} = {each.default}"


def _engine(engine):
    yield from (f"attribute engine.{name}" for name in vars(engine) if not name.startswith("_"))
    stats = engine.cache_stats()
    yield from (f"cache_stats {key}" for key in stats)
    for name, tier in stats["tiers"].items():
        yield from (f"cache_stats tiers.{name}.{key}" for key in tier)


def _server(engine):
    with hosted(engine) as url:
        requests.post(f"{url}/v1/completions", json={"prompt": text(0, 9), "max_tokens": 3})
        spec, metrics = requests.get(f"{url}/openapi.json").json(), requests.get(f"{url}/metrics")
    for path, methods in spec["paths"].items():
        for method, route in methods.items():
            yield (name := f"route {method.upper()} {path}")
            if body := route.get("requestBody"):
                model = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                properties = spec["components"]["schemas"][model]["properties"]
                yield from (f"{name} takes {field}" for field in properties)
    for family in text_string_to_metric_families(metrics.text):
        labels = sorted({label for sample in family.samples for label in sample.labels})
        yield f"metric {family.name} {family.type} {labels}"


def _commands(command, name):
    yield f"command {name}"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        if each in arguments:
            yield f"command {name} argument {arguments.index(each)}: {each.name}"
        else:
            yield from (f"command {name} {flag} = {each.default}" for flag in each.opts)
            yield from (f"command {name} {flag}" for flag in each.secondary_opts)
        if each.envvar:
            yield f"command {name} reads {each.envvar}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{name} {word}")


if __name__ == "__main__":
    print(*sorted(current_surface() - set(RELEASED.read_text().splitlines())), sep="\n")
