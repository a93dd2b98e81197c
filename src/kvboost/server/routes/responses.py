"""The OpenAI Responses API, without stored responses or conversations."""

import json
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import count
from typing import ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from kvboost.api import TokenDelta
from kvboost.checks import shown
from kvboost.server.job import Job, Tool
from kvboost.server.routes import openai
from kvboost.server.routes.common import (
    Body,
    CallerDep,
    Content,
    SamplingBody,
    ServiceDep,
    message,
    tool_call_entry,
)
from kvboost.server.run import Run
from kvboost.server.service import Service
from kvboost.server.wire import Json, events, json_response, new_id, unsupported

router, PATH = APIRouter(), "/v1/responses"


class Item(Body):
    """An input item: a message, a function call or a function call's output."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""


class Function(Body):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        if self.type != "function":
            raise unsupported(f"a tool of type {shown(self.type)}")
        return Tool(self.name, self.description, self.parameters, self.strict)


class TextConfig(Body):
    UNSUPPORTED: ClassVar = {"verbosity": ("medium",)}

    format: openai.Format = openai.Format()


class Reasoning(Body):
    UNSUPPORTED: ClassVar = {"effort": ("none",)}


class ResponsesRequest(SamplingBody):
    UNSUPPORTED: ClassVar = {
        "background": (False,),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "store": (False,),
        "truncation": ("disabled",),
    }

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Sequence[Function] = ()
    tool_choice: Literal["auto", "none", "required"] | Function = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning | None = None
    top_logprobs: int = 0
    include: Sequence[str] = ()
    metadata: dict[str, str] | None = None

    def job(self) -> Job:
        scored, choice = "message.output_text.logprobs" in self.include, self.tool_choice
        options = {
            "max_new_tokens": self.max_output_tokens,
            "json_schema": self.text.format.output_schema(),
            "logprobs": self.top_logprobs if scored or self.top_logprobs else None,
        }
        return Job(
            [self._messages()],
            self.sampling() | options,
            tools=[each.tool() for each in self.tools],
            choice=choice if isinstance(choice, str) else "required",
            chosen=None if isinstance(choice, str) else choice.tool().name,
            one_call=not self.parallel_tool_calls,
        )

    def _messages(self) -> list[Json]:
        messages = [message("system", self.instructions)] if self.instructions else []
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "message":
                if "content" not in item.model_fields_set:
                    raise unsupported("a reference to a stored item")
                messages.append(message(item.role, item.content))
            elif item.type == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(message("assistant", ""))
                call = tool_call_entry(item.call_id, item.name, item.arguments)
                messages[-1].setdefault("tool_calls", []).append(call)
            elif item.type == "function_call_output":
                messages.append(message("tool", item.output) | {"tool_call_id": item.call_id})
            elif item.type != "reasoning":  # another model's reasoning is dropped from the prompt
                raise unsupported(f"input of type {shown(item.type)}")
        return messages


@router.post(PATH)
async def respond(body: ResponsesRequest, caller: CallerDep, service: ServiceDep) -> Response:
    writer = EventWriter(body, service, await service.start(body.job(), caller))
    if body.stream:
        numbers = count()
        numbered = (each | {"sequence_number": next(numbers)} async for each in writer.events())
        return events(numbered, PATH, named=True)
    return json_response([each async for each in writer.events()][-1]["response"])


class EventWriter:
    """Produces a response's events. The last one holds the full response."""

    def __init__(self, body: ResponsesRequest, service: Service, run: Run) -> None:
        self._service, self._run = service, run
        self._output: list[Json] = []
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._text_location = {
            "item_id": self._message["id"],
            "output_index": 0,
            "content_index": 0,
        }
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        self._head = body.model_dump(
            include=echoed | {"temperature", "top_p", "tools", "tool_choice"}
        )
        self._head |= {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._head |= {"model": run.model, "store": False, "error": None}

    async def events(self) -> AsyncIterator[Json]:
        initial: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": initial}
        yield {"type": "response.in_progress", "response": initial}
        (choice,), sent = self._run.choices, 0
        async for _, _, text in self._run:
            for event in self._start_message() if text and text == choice.text else ():
                yield event
            if text:
                logprobs, sent = self._logprobs(choice.pieces[sent:]), len(choice.pieces)
                delta = {"delta": text, "logprobs": logprobs}
                yield {"type": "response.output_text.delta"} | self._text_location | delta
        for event in self._final_events():
            yield event

    def _start_message(self) -> Iterator[Json]:
        item = self._message | {"status": "in_progress", "content": []}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        yield {"type": "response.content_part.added", "part": part} | self._text_location

    def _final_events(self) -> Iterator[Json]:
        (choice,), usage = self._run.choices, self._run.usage
        status = "incomplete" if openai.finish_reason(choice) == "length" else "completed"
        if choice.text or not choice.calls:
            yield from () if choice.text else self._start_message()
            output = {"text": choice.text, "logprobs": self._logprobs(choice.pieces)}
            part = {"type": "output_text", "annotations": []} | output
            yield {"type": "response.output_text.done"} | self._text_location | output
            yield {"type": "response.content_part.done", "part": part} | self._text_location
            yield self._done(self._message | {"status": status, "content": [part]})
        for call in choice.calls:
            yield from self._call(call.name, json.dumps(call.arguments))
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": openai.reuse(usage) | {"cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt + usage.generated,
        }
        incomplete_details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        final = {
            "status": status,
            "output": self._output,
            "usage": counts,
            "incomplete_details": incomplete_details,
        }
        yield {"type": f"response.{status}", "response": self._head | final}

    def _call(self, name: str, arguments: str) -> Iterator[Json]:
        item = {
            "id": new_id("fc_"),
            "type": "function_call",
            "call_id": new_id("call_"),
            "name": name,
        }
        location = {"item_id": item["id"], "output_index": len(self._output)}
        initial = item | {"status": "in_progress", "arguments": ""}
        yield {
            "type": "response.output_item.added",
            "output_index": len(self._output),
            "item": initial,
        }
        yield {"type": "response.function_call_arguments.delta", "delta": arguments} | location
        final = {"name": name, "arguments": arguments}
        yield {"type": "response.function_call_arguments.done"} | final | location
        yield self._done(item | {"status": "completed"} | final)

    def _done(self, item: Json) -> Json:
        self._output.append(item)
        index = len(self._output) - 1
        return {"type": "response.output_item.done", "output_index": index, "item": item}

    def _logprobs(self, pieces: Sequence[TokenDelta]) -> list[Json]:
        return [
            openai.token_logprob(self._service, each.logprob) for each in pieces if each.logprob
        ]
