"""The OpenAI Chat Completions API."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from fastapi import Response

from kvboost.api import TokenDelta
from kvboost.chat.protocols.openai import OpenAIChat
from kvboost.results import DeltaKind, ToolCall
from kvboost.server.bodies import new_router
from kvboost.server.job import Job
from kvboost.server.routes import openai
from kvboost.server.routes.common import CallerDep, ServiceDep
from kvboost.server.run import Choice, Step
from kvboost.server.service import Service
from kvboost.server.wire import Json, events

router, PATH = new_router(), "/v1/chat/completions"
REASONING_FIELDS = "reasoning_content", "reasoning"  # DeepSeek's name and vLLM's; clients read one


class ChatRequest(openai.Completion, OpenAIChat):
    UNSUPPORTED: ClassVar = {"audio": (), "echo": (False,), "modalities": (["text"],)}

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def job(self) -> Job:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        top = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return Job(
            [self.chat()],
            self.sampling() | {"max_new_tokens": getattr(self, limit), "logprobs": top},
            n=self.n,
            stop_tokens=self.stop_token_ids,
            field_names=self.field_names(max_new_tokens=limit, logprobs="top_logprobs"),
        )


@router.post(PATH)
async def chat(body: ChatRequest, caller: CallerDep, service: ServiceDep) -> Response:
    run = await service.start(body.job, caller)
    if body.stream:
        head = openai.response_header(run, "chatcmpl-", "chat.completion.chunk")
        return events(openai.chunks(run, head, body.stream_options, partial(_updates, service)))
    await run.finish()
    choices = (_full_choice(service, choice) for choice in run.choices)
    head = openai.response_header(run, "chatcmpl-", "chat.completion")
    return await openai.whole_response(head, choices, run, caller, service)


def _full_choice(service: Service, choice: Choice) -> Json:
    result = choice.result
    output: Json = {"role": "assistant", "content": result.content, "refusal": None}
    if result.reasoning:
        output |= dict.fromkeys(REASONING_FIELDS, result.reasoning)
    if calls := result.tool_calls:
        output |= {"content": result.content or None, "tool_calls": [*map(_call, calls)]}
    return {
        "index": choice.index,
        "message": output,
        "logprobs": _logprobs(service, choice.deltas),
        "finish_reason": choice.finish_reason,
    }


def _updates(service: Service, step: Step) -> list[Json]:
    """Return the streamed choice updates for one step. The last step adds the finish reason."""
    choice, delta = step
    if not delta:
        return [_update({}, finish_reason=choice.finish_reason)]
    # The role comes alone, since OpenAI's SDK counts the logprobs of a choice's first chunk twice.
    updates = [_update({"role": "assistant", "content": ""})] if len(choice.deltas) == 1 else []
    added, logprobs = _added_to_message(choice, delta), _logprobs(service, [delta])
    return [*updates, _update(added, logprobs)] if added or logprobs else updates


def _update(added: Json, logprobs: Any = None, finish_reason: str | None = None) -> Json:
    return {"delta": added, "logprobs": logprobs, "finish_reason": finish_reason}


def _added_to_message(choice: Choice, delta: TokenDelta) -> Json:
    """Return the content, reasoning and calls that a choice's latest token adds to its message."""
    added: Json = {}
    calls: dict[int, Json] = {}
    index = choice.calls_started - 1 - sum(x.kind is DeltaKind.CALL_START for x in delta.parts)
    for part in delta.parts:
        if part.kind is DeltaKind.CALL_START and part.call:
            calls[index := index + 1] = _call(part.call)
        elif part.kind is DeltaKind.ARGUMENTS:
            call = calls.setdefault(index, {"function": {"arguments": ""}})
            call["function"]["arguments"] += part.text
        elif part.text:  # content, reasoning, or a call that has failed
            for name in REASONING_FIELDS if part.kind is DeltaKind.REASONING else ["content"]:
                added[name] = added.get(name, "") + part.text
    if calls:
        added["tool_calls"] = [{"index": number} | call for number, call in calls.items()]
    return added


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function}


def _logprobs(service: Service, deltas: Sequence[TokenDelta]) -> Any:
    content = [openai.token_logprob(service, each.logprob) for each in deltas if each.logprob]
    return {"content": content, "refusal": None} if content else None
