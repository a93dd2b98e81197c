"""The OpenAI Chat Completions API."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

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
    ServiceDep,
    message,
    tool_call_entry,
)
from kvboost.server.run import Choice, Step
from kvboost.server.service import Service
from kvboost.server.wire import Json, events, json_response, new_id, unsupported

router, PATH = APIRouter(), "/v1/chat/completions"


class Function(Body):
    name: str
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False
    arguments: str | Json = ""  # set only in a tool call


class ToolObject(Body):
    """A tool definition, a tool call or a tool choice, which all have this shape."""

    type: str = "function"
    id: str = ""
    function: Function | None = None

    def checked(self) -> Function:
        """Return the function, rejecting any other type of tool."""
        if self.type != "function" or not self.function:
            raise unsupported(f"a tool of type {shown(self.type)} with no function")
        return self.function

    def tool(self) -> Tool:
        function = self.checked()
        return Tool(function.name, function.description, function.parameters, function.strict)


class Message(Body):
    UNSUPPORTED: ClassVar = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_calls: Sequence[ToolObject] = ()
    tool_call_id: str | None = None

    def plain(self) -> Json:
        """Return the message in the format that chat templates expect."""
        calls = [(call.id, call.checked()) for call in self.tool_calls]
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [tool_call_entry(id, call.name, call.arguments) for id, call in calls],
        }
        return message(self.role, self.content) | {
            k: value for k, value in optional.items() if value
        }


class ChatRequest(openai.Completion):
    UNSUPPORTED: ClassVar = {
        "audio": (),
        "function_call": ("none",),
        "functions": (),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Sequence[ToolObject] = ()
    tool_choice: Literal["auto", "none", "required"] | ToolObject = "auto"
    parallel_tool_calls: bool = True

    def job(self) -> Job:
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        top = self.top_logprobs if self.logprobs or self.top_logprobs else None
        choice = self.tool_choice
        return Job(
            [[each.plain() for each in self.messages]],
            self.sampling() | {"max_new_tokens": limit, "logprobs": top},
            n=self.n,
            tools=[each.tool() for each in self.tools],
            choice=choice if isinstance(choice, str) else "required",
            chosen=None if isinstance(choice, str) else choice.checked().name,
            one_call=not self.parallel_tool_calls,
        )


@router.post(PATH)
async def chat(body: ChatRequest, caller: CallerDep, service: ServiceDep) -> Response:
    run = await service.start(body.job(), caller)
    if body.stream:
        head = openai.response_header(run, "chatcmpl-", "chat.completion.chunk")
        return events(
            openai.chunks(run, head, body.stream_options, partial(_deltas, service)), PATH
        )
    await run.finish()
    choices = [_full_choice(service, choice) for choice in run.choices]
    head = openai.response_header(run, "chatcmpl-", "chat.completion")
    return json_response(head | {"choices": choices, "usage": openai.usage_json(run)})


def _full_choice(service: Service, choice: Choice) -> Json:
    output: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.calls:
        output |= {"content": choice.text or None, "tool_calls": _calls(choice)}
    return {
        "index": choice.index,
        "message": output,
        "logprobs": _logprobs(service, choice.pieces),
        "finish_reason": openai.finish_reason(choice),
    }


def _deltas(service: Service, step: Step) -> list[Json]:
    """Return the streamed choice updates for one step. The last step adds the finish reason."""
    choice, piece, text = step
    delta: Json = {"content": text} if text else {}
    if piece and len(choice.pieces) == 1:
        delta = {"role": "assistant", "content": text}
    if not piece and choice.calls:
        delta["tool_calls"] = [{"index": n} | call for n, call in enumerate(_calls(choice))]
    logprobs = _logprobs(service, [piece] if piece else [])
    updates: list[Json] = [{"delta": delta, "logprobs": logprobs, "finish_reason": None}]
    updates = updates if delta or logprobs else []
    if not piece:
        updates.append(
            {"delta": {}, "logprobs": None, "finish_reason": openai.finish_reason(choice)}
        )
    return updates


def _calls(choice: Choice) -> list[Json]:
    functions = [{"name": c.name, "arguments": json.dumps(c.arguments)} for c in choice.calls]
    return [{"id": new_id("call_"), "type": "function", "function": each} for each in functions]


def _logprobs(service: Service, pieces: Sequence[TokenDelta]) -> Any:
    content = [openai.token_logprob(service, each.logprob) for each in pieces if each.logprob]
    return {"content": content, "refusal": None} if content else None
