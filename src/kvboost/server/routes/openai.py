"""The models routes, and the request models and response parts shared by the OpenAI routes."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import APIRouter, Response

from kvboost.chat.protocols.fields import Body
from kvboost.results import Logprob
from kvboost.server.routes.common import SamplingBody, ServiceDep, token_text
from kvboost.server.run import Run, Step, Usage
from kvboost.server.service import Service
from kvboost.server.wire import APIError, Json, json_response, new_id

router = APIRouter()
STARTED = int(time.time())


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Completion(SamplingBody):
    """The fields that Completions and Chat Completions requests share."""

    n: int = 1
    stop: str | list[str] | None = None
    stop_token_ids: Sequence[int] = ()
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stream_options: StreamOptions = StreamOptions()

    def sampling(self) -> Json:
        names = "presence_penalty", "frequency_penalty", "logit_bias"
        options = {name: getattr(self, name) for name in names} | super().sampling()
        return options | {"stop": self.stop or None}


@router.get("/v1/models")
async def models(service: ServiceDep) -> Response:
    names = service.settings.model, *service.engine.adapters
    return json_response({"object": "list", "data": [_model(service, name) for name in names]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: ServiceDep) -> Response:
    if name not in (service.settings.model, *service.engine.adapters):
        raise APIError(
            f"no model has that name; this server serves {service.settings.model}",
            404,
            "model_not_found",
        )
    return json_response(_model(service, name))


def _model(service: Service, name: str) -> Json:
    identity = {"id": name, "max_model_len": service.engine.context_length}
    return identity | {"object": "model", "created": STARTED, "owned_by": "kvboost"}


def response_header(run: Run, prefix: str, kind: str) -> Json:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": run.model}


def reuse(usage: Usage) -> Json:
    """Return the KV reuse fields of a response's usage."""
    return {"cached_tokens": usage.cached, "moved_tokens": usage.moved, "exact": usage.exact}


def usage_json(run: Run) -> Json:
    usage = run.usage
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": reuse(usage),
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


def token_logprob(service: Service, scored: Logprob) -> Json:
    """Return a token's logprob and top alternatives in OpenAI's format."""

    def entry(token: int, logprob: float) -> Json:
        data = service.token_bytes(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    return entry(scored.token, scored.logprob) | {
        "top_logprobs": [entry(*alternative) for alternative in scored.top]
    }


async def chunks(
    run: Run, head: Json, options: StreamOptions, choices_of: Callable[[Step], list[Json]]
) -> AsyncIterator[Json | str]:
    """Yield the chunks of a streamed response, then its usage if requested, then "[DONE]"."""
    async for step in run:
        for choice in choices_of(step):
            usage: Any = usage_json(run) if options.continuous_usage_stats else None
            yield head | {"choices": [{"index": step.choice.index} | choice], "usage": usage}
    if options.include_usage:
        yield head | {"choices": [], "usage": usage_json(run)}
    yield "[DONE]"
