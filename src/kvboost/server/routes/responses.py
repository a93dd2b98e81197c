"""The OpenAI Responses API. `response_events` writes its output."""

import time
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from fastapi import Response

from kvboost.chat.protocols.fields import Body
from kvboost.chat.protocols.responses import Item, ResponsesChat
from kvboost.server.bodies import new_router
from kvboost.server.job import Job
from kvboost.server.routes.common import CallerDep, Format, SamplingBody, ServiceDep
from kvboost.server.routes.response_events import EventWriter
from kvboost.server.wire import Json, events, json_response, new_id

router, PATH = new_router(), "/v1/responses"
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"),
    *("previous_response_id", "temperature", "top_p"),
}


class TextConfig(Body):
    format: Format = Format()


class ResponsesRequest(SamplingBody, ResponsesChat):
    UNSUPPORTED: ClassVar = {"background": (False,)}

    max_output_tokens: int | None = None
    text: TextConfig = TextConfig()
    top_logprobs: int = 0
    include: Sequence[str] = ()
    metadata: Json | None = None
    store: bool = True
    previous_response_id: str | None = None

    def formats(self) -> list[Format]:
        return [self.text.format, *super().formats()]

    def job(self, items: Sequence[Item]) -> Job:
        scored = "message.output_text.logprobs" in self.include
        options = {
            "max_new_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if scored or self.top_logprobs else None,
        }
        names = self.field_names(max_new_tokens="max_output_tokens", logprobs="top_logprobs")
        return Job([self.chat(items)], self.sampling() | options, field_names=names)

    def head(self, model: str) -> Json:
        """Return the fields of the response that are known before any output."""
        given = self.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        functions = {"type": "function", "description": "", "parameters": {}, "strict": False}
        tools = [
            functions | x if x.get("type", "function") == "function" else x
            for x in given.get("tools", ())
        ]
        return self.model_dump(include=_ECHOED) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "tools": tools,
            "tool_choice": given.get("tool_choice", "auto"),
        }


@router.post(PATH)
async def respond(body: ResponsesRequest, caller: CallerDep, service: ServiceDep) -> Response:
    store, tenant = service.responses, caller.tenant

    def conversation() -> tuple[list[Item], list[Json]]:
        items = []
        if body.previous_response_id:
            previous = store.response(tenant, body.previous_response_id)
            items = [*map(Item.model_validate, previous["input"] + previous["response"]["output"])]
        stored = iter(store.items(tenant, [item.id for item in body.items if item.is_reference]))
        items += [Item.model_validate(next(stored)) if x.is_reference else x for x in body.items]
        return items, [item.model_dump(exclude_unset=True) for item in items if body.store]

    items, inputs = await service.workers.run(caller, conversation)

    def finished(response: Json) -> None:
        if body.store:
            store.add(tenant, response, inputs)

    run = await service.start(partial(body.job, items), caller)
    packs = "reasoning.encrypted_content" in body.include
    writer = EventWriter(service, run, body.head(run.model), body.offered(items), packs, finished)
    if body.stream:
        return events(writer.events(), named=True, ping=writer.ping)
    return json_response(await writer.whole())


@router.get(PATH + "/{response_id}")
async def retrieve(response_id: str, caller: CallerDep, service: ServiceDep) -> Response:
    find = partial(service.responses.response, caller.tenant, response_id)
    return await service.workers.run(caller, lambda: json_response(find()["response"]))


@router.delete(PATH + "/{response_id}")
async def delete(response_id: str, caller: CallerDep, service: ServiceDep) -> Response:
    await service.workers.run(caller, partial(service.responses.delete, caller.tenant, response_id))
    return json_response({"id": response_id, "object": "response", "deleted": True})
