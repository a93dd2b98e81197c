"""The models routes, and the request models and response parts shared by the OpenAI routes."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from fastapi import Response

from kvboost.chat.protocols.fields import Body
from kvboost.results import Logprob
from kvboost.server.access import Caller
from kvboost.server.bodies import new_router
from kvboost.server.routes.common import SamplingBody, ServiceDep, token_text
from kvboost.server.run import Run, Step, Usage
from kvboost.server.service import Service
from kvboost.server.settings import served_name
from kvboost.server.wire import APIError, Json, json_list_response, json_response, new_id

router = new_router()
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
    return json_response({"object": "list", "data": [*_models(service).values()]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: ServiceDep) -> Response:
    if name not in (served := _models(service)):
        raise APIError(
            f"no model has that name; this server serves {service.settings.model}",
            404,
            "model_not_found",
        )
    return json_response(served[name])


def _models(service: Service) -> dict[str, Json]:
    settings, engine = service.settings, service.engine
    lengths = dict.fromkeys([settings.model, *engine.adapters], engine.context_length)
    if service.embedder:
        lengths.setdefault(served_name(settings.embedding_model or ""), service.embedder.max_tokens)
    common = {"object": "model", "created": STARTED, "owned_by": "kvboost"}
    return {name: {"id": name, "max_model_len": n} | common for name, n in lengths.items()}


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


async def whole_response(
    head: Json, choices: Iterable[Json], run: Run, caller: Caller, service: Service
) -> Response:
    """Return a response that is not streamed. `choices` is consumed off the event loop."""
    respond = partial(json_list_response, head | {"usage": usage_json(run)}, "choices", choices)
    return await service.workers.run(caller, respond)


def token_logprob(service: Service, scored: Logprob) -> Json:
    """Return a token's logprob and top alternatives in OpenAI's format."""

    def entry(token: int, logprob: float) -> Json:
        data = service.token_bytes(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    return entry(scored.token, scored.logprob) | {
        "top_logprobs": [entry(*alternative) for alternative in scored.top]
    }


async def chunks(
    run: Run,
    head: Json,
    options: StreamOptions,
    choices_of: Callable[[Step], list[Json]],
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] | None = None,
) -> AsyncIterator[Json | str]:
    """Yield the chunks of a streamed response, then its usage if requested, then "[DONE]".

    `in_thread` builds each choice's first chunk, if that may be large.
    """

    def encoded(step: Step) -> list[str]:
        usage = usage_json(run) if options.continuous_usage_stats else None
        choices = ({"index": step.choice.index} | choice for choice in choices_of(step))
        return [json.dumps(head | {"choices": [choice], "usage": usage}) for choice in choices]

    async for step in run:
        if in_thread and len(step.choice.deltas) <= 1:
            ready = await in_thread(partial(encoded, step))
        else:
            ready = encoded(step)
        for chunk in ready:
            yield chunk
    if options.include_usage:
        yield head | {"choices": [], "usage": usage_json(run)}
    yield "[DONE]"
