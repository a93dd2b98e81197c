"""One answer for an operator, from those of all replicas."""

import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response
from starlette.types import Message

from kvboost.server.wire import answer

MEANS = "_rate", "_per_token", "audit_agreement", "audit_divergence"


def merged(answers: Sequence[tuple[Message, bytes]]) -> Response:
    start, body = max(answers, key=lambda each: each[0]["status"])
    kind, bodies = dict(start["headers"])[b"content-type"].decode(), [x for _, x in answers]
    if start["status"] != 200:
        return Response(body, start["status"], media_type=kind)
    if "json" not in kind:
        return Response(_labelled(bodies), media_type=kind)
    own = [json.loads(each) for each in bodies]
    return answer(_summed("", own) | {"replicas": own})


def _summed(name: str, values: Sequence[Any]) -> Any:
    values = [each for each in values if each is not None] or [None]
    if isinstance(values[0], dict):
        return {key: _summed(key, [each.get(key) for each in values]) for key in values[0]}
    if isinstance(values[0], int | float):
        return sum(values) / len(values) if name.endswith(MEANS) else sum(values)
    return [x for each in values for x in each] if name == "recent" else values[0]


def _labelled(expositions: Sequence[bytes]) -> bytes:
    families: dict[str, Any] = {}
    for number, text in enumerate(expositions):
        for family in text_string_to_metric_families(text.decode()):
            own = [x._replace(labels=x.labels | {"replica": str(number)}) for x in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += own
    collector: Any = SimpleNamespace(collect=families.values)
    return generate_latest(collector)
