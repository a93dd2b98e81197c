"""The Text Generation Inference (TGI) API."""

from collections.abc import AsyncIterator
from functools import partial
from importlib.metadata import version
from typing import ClassVar

from fastapi import Response
from pydantic import Field

from kvboost.chat.protocols.fields import Body, unsupported
from kvboost.checks import shown
from kvboost.results import Logprob
from kvboost.server.bodies import new_router
from kvboost.server.job import Job
from kvboost.server.routes import openai
from kvboost.server.routes.common import CacheBody, CallerDep, ServiceDep
from kvboost.server.run import Run
from kvboost.server.service import Service
from kvboost.server.settings import MAX_STOPS
from kvboost.server.wire import Json, events, json_response

router = new_router()


class Grammar(Body):
    type: str
    value: Json | str

    def constraint(self) -> Json:
        """Return the grammar as a keyword of `generate`."""
        if self.type not in ("json", "json_schema", "regex"):
            raise unsupported(f"a grammar of type {shown(self.type)}")
        if self.type == "json_schema" and isinstance(self.value, dict) and "schema" in self.value:
            return {"json_schema": self.value["schema"]}
        return {"regex" if self.type == "regex" else "json_schema": self.value}


class Parameters(Body):
    UNSUPPORTED: ClassVar = {"best_of": (1,), "watermark": (False,)}

    adapter_id: str | None = None
    max_new_tokens: int = 100
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    truncate: int | None = Field(default=None, ge=1)
    grammar: Grammar | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0


class GenerateRequest(CacheBody):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False

    def job(self, *, scored: bool) -> Job:
        """Convert to a `Job`. With `scored`, the output tokens get logprobs."""
        parameters = self.parameters
        sampling = {"temperature", "top_k", "top_p"}
        others = {"max_new_tokens", "repetition_penalty", "frequency_penalty", "seed", "stop"}
        options = parameters.model_dump(include=sampling | others) | self.caching()
        options |= {
            "do_sample": parameters.do_sample
            or any(options[name] is not None for name in sampling),
            "adapter": parameters.adapter_id,
            "logprobs": parameters.top_n_tokens if scored else None,
            "prompt_logprobs": 0 if parameters.decoder_input_details else None,
        }
        options |= parameters.grammar.constraint() if parameters.grammar else {}
        names = {"logprobs": "top_n_tokens"}
        return Job([self.inputs], options, last_tokens=parameters.truncate, field_names=names)


@router.post("/")
async def either(body: GenerateRequest, caller: CallerDep, service: ServiceDep) -> Response:
    """Generate, streamed or not. This is the route that `InferenceClient` posts to."""
    if body.stream:
        return await generate_stream(body, caller, service)
    return json_response([await _generated(body, caller, service)])


@router.post("/generate")
async def generate(body: GenerateRequest, caller: CallerDep, service: ServiceDep) -> Response:
    return json_response(await _generated(body, caller, service))


@router.post("/generate_stream")
async def generate_stream(
    body: GenerateRequest, caller: CallerDep, service: ServiceDep
) -> Response:
    run = await service.start(partial(body.job, scored=True), caller)
    return events(_events(body, service, run))


@router.get("/info")
async def info(service: ServiceDep) -> Response:
    context = service.engine.context_length
    return json_response(
        {
            "model_id": service.settings.model,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": service.settings.max_queue,
            "max_best_of": 1,
            "max_stop_sequences": MAX_STOPS,
            "max_input_tokens": context,
            "max_total_tokens": context,
            "router": "kvboost",
            "version": version("kvboost-engine"),
        }
    )


async def _generated(body: GenerateRequest, caller: CallerDep, service: Service) -> Json:
    detailed = body.parameters.details or body.parameters.decoder_input_details
    run = await service.start(partial(body.job, scored=detailed), caller)
    await run.finish()
    return await service.workers.run(caller, partial(_whole, body, service, run, detailed))


def _whole(body: GenerateRequest, service: Service, run: Run, detailed: bool) -> Json:
    response: Json = {"generated_text": _text(body, run)}
    if detailed:
        (choice,), scored = run.choices, run.choices[0].result.logprobs
        prompt = choice.prompt if body.parameters.decoder_input_details else []
        prefill = zip(
            prompt, [None, *(each.logprob for each in choice.prompt_logprobs)], strict=False
        )
        response["details"] = _details(body, run) | {
            "prefill": [_token(service, *each) for each in prefill],
            "tokens": [_token(service, each.token, each.logprob) for each in scored],
            "top_tokens": [_top(service, each) for each in scored if each.top],
        }
    return response


async def _events(body: GenerateRequest, service: Service, run: Run) -> AsyncIterator[Json]:
    async for choice, delta in run:
        if delta and (entry := delta.logprob):
            event = {
                "index": len(choice.deltas),
                "token": _token(service, delta.token, entry.logprob) | {"text": delta.text},
                "top_tokens": _top(service, entry),
                "generated_text": None,
                "details": None,
            }
            if delta.is_last:
                event |= {"generated_text": _text(body, run), "details": _details(body, run)}
            yield event


def _text(body: GenerateRequest, run: Run) -> str:
    return body.inputs * body.parameters.return_full_text + run.choices[0].text


def _details(body: GenerateRequest, run: Run) -> Json:
    result = run.choices[0].result
    ended = "stop_sequence" if result.stop_string else "eos_token"
    return openai.reuse(run.usage) | {
        "finish_reason": "length" if result.finish_reason == "length" else ended,
        "generated_tokens": result.generated_tokens,
        "input_length": result.prompt_tokens,
        "seed": body.parameters.seed,
    }


def _top(service: Service, entry: Logprob) -> list[Json]:
    return [_token(service, *each) for each in entry.top]


def _token(service: Service, token: int, logprob: float | None) -> Json:
    text = service.token_bytes(token).decode(errors="replace")
    return {"id": token, "text": text, "logprob": logprob, "special": token in service.special}
