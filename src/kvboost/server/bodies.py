"""Parses and validates request bodies off the event loop, within limits on their structure."""

import json
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from kvboost.chat.protocols.fields import first_problem
from kvboost.checks import MAX_JSON_DEPTH, nests_too_deeply
from kvboost.server.settings import MAX_JSON_DELIMITERS, MAX_JSON_VALUES
from kvboost.server.wire import APIError

# These fields may hold more numbers than `MAX_JSON_VALUES`.
TOKEN_FIELDS = "prompt", "tokens", "logit_bias"


def new_router() -> APIRouter:
    return APIRouter(route_class=_ParsingRoute)


class _ParsedRequest(Request):
    parsed: BaseModel

    async def json(self) -> Any:
        return self.parsed


class _ParsingRoute(APIRoute):
    """Hands FastAPI a body that is validated already, which it accepts as it is."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler, model = super().get_route_handler(), self.endpoint.__annotations__.get("body")

        async def parse_first(original: Request) -> Response:
            request = _ParsedRequest(original.scope, original.receive)
            service, caller = request.app.state.service, request.state.caller
            value, count = await service.workers.run(caller, partial(parse, await request.body()))
            service.body_values.take(caller, count)  # a validated value takes hundreds of bytes
            request.parsed = await service.workers.run(caller, partial(_validated, value, model))
            return await handler(request)

        return parse_first if model else handler


def parse(data: bytes) -> tuple[Any, int]:
    """Return a body's JSON value and the number of values in it, or raise the client's error."""
    # The JSON parser and the validator hold the GIL, so what they are given must be bounded first.
    if count_delimiters(data) > MAX_JSON_DELIMITERS:
        raise APIError(
            f"the body has more than {MAX_JSON_DELIMITERS:,} commas, brackets and quotes"
        )
    if b"\0" in data:  # UTF-16 has NUL bytes, and would evade the nesting check
        raise APIError("the body must be JSON in UTF-8")
    if nests_too_deeply(data):
        raise APIError(f"the body nests more than {MAX_JSON_DEPTH} deep")
    try:
        value = json.loads(data)
    except ValueError as error:
        raise APIError(
            f"the body is not JSON: {getattr(error, 'msg', 'it is not UTF-8')}"
        ) from None
    return value, _count_values(value)


def _validated(value: Any, model: Any) -> BaseModel:
    try:
        parsed: BaseModel = model.model_validate(value)
    except ValidationError as error:
        raise first_problem(error.errors(include_url=False, include_input=False)) from None
    return parsed


def count_delimiters(data: bytes) -> int:
    """Return a quick upper bound on the number of values in a JSON text."""
    return sum(map(data.count, b',[{"'))


def _count_values(body: Any) -> int:
    if isinstance(body, dict):
        body = [x for name, x in body.items() if name not in TOKEN_FIELDS or not _is_ids(x)]
    count, pending = 0, [body]
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            if (count := count + len(value)) > MAX_JSON_VALUES:
                raise APIError(f"the body has more than {MAX_JSON_VALUES:,} values")
            pending += value.values() if isinstance(value, dict) else value
    return count


def _is_ids(value: Any) -> bool:
    """Return whether a value is a list of integers, a short list of such lists, or biases."""
    if isinstance(value, dict):
        return set(map(type, value.values())) <= {int, float}
    if not isinstance(value, list):
        return False
    lists = value if value and type(value[0]) is list and len(value) < 1000 else [value]
    return all(type(each) is list and set(map(type, each)) == {int} for each in lists)
