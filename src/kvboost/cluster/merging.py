"""Merges the replicas' responses to a broadcast request into one."""

import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response
from starlette.types import Message

from kvboost.server.wire import json_response

AVERAGED_SUFFIXES = "_rate", "_per_token", "audit_agreement", "audit_divergence"


def merged(answers: Sequence[tuple[Message, bytes]]) -> Response:
    """Return the response with the highest error status, or else the combined JSON or metrics."""
    start, body = max(answers, key=lambda item: item[0]["status"])
    kind, bodies = dict(start["headers"])[b"content-type"].decode(), [x for _, x in answers]
    if start["status"] != 200:
        return Response(body, start["status"], media_type=kind)
    if "json" not in kind:
        return Response(_label_by_replica(bodies), media_type=kind)
    parsed = [json.loads(item) for item in bodies]
    return json_response(_aggregate("", parsed) | {"replicas": parsed})


def first_found(answers: Sequence[tuple[Message, bytes]]) -> Response:
    """Return the response of a replica that has what was asked for, or else an error."""
    start, body = min(answers, key=lambda item: item[0]["status"])
    return Response(body, start["status"], media_type="application/json")


def _aggregate(name: str, values: Sequence[Any]) -> Any:
    """Combine the replicas' values of a field. Counts are summed, and rates are averaged."""
    values = [value for value in values if value is not None] or [None]
    if isinstance(values[0], dict):
        return {key: _aggregate(key, [value.get(key) for value in values]) for key in values[0]}
    if isinstance(values[0], int | float):
        return sum(values) / len(values) if name.endswith(AVERAGED_SUFFIXES) else sum(values)
    return [x for value in values for x in value] if name == "recent" else values[0]


def _label_by_replica(expositions: Sequence[bytes]) -> bytes:
    """Merge Prometheus expositions, adding a `replica` label to every sample."""
    families: dict[str, Any] = {}
    for number, text in enumerate(expositions):
        for family in text_string_to_metric_families(text.decode()):
            samples = [
                x._replace(labels=x.labels | {"replica": str(number)}) for x in family.samples
            ]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
    collector: Any = SimpleNamespace(collect=families.values)
    return generate_latest(collector)
