"""The Anthropic Messages API."""

import json
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from kvboost.checks import shown
from kvboost.server.job import Job, Tool
from kvboost.server.routes.common import (
    Body,
    CallerDep,
    Part,
    SamplingBody,
    ServiceDep,
    message,
    text_of,
    tool_call_entry,
)
from kvboost.server.routes.openai import Format
from kvboost.server.run import Choice, Run
from kvboost.server.wire import Json, events, json_response, new_id, unsupported

router, PATH = APIRouter(), "/v1/messages"


class CacheControl(Body):
    ttl: Literal["5m", "1h"] = "5m"


class Block(Part):
    """A content block: text, a tool use or a tool result."""

    cache_control: CacheControl | None = None
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "str | list[Block]" = ""
    is_error: bool = False

    @property
    def breakpoint(self) -> CacheControl | None:
        """The `cache_control` of this block or of the first nested block that has one."""
        inner = [] if isinstance(self.content, str) else self.content
        return next(
            filter(None, [self.cache_control, *(block.breakpoint for block in inner)]), None
        )


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ToolDefinition(Body):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False
    cache_control: CacheControl | None = None

    def tool(self) -> Tool:
        if self.type != "custom":
            raise unsupported(f"a tool of type {shown(self.type)}")
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    UNSUPPORTED: ClassVar = {"effort": ("high",)}  # "high" is the default effort

    format: Format | None = None


class MessagesRequest(SamplingBody):
    UNSUPPORTED: ClassVar = {
        "container": (),
        "mcp_servers": (),
        "thinking": ({"type": "disabled"},),
    }

    messages: list[InputMessage] = Field(min_length=1)
    system: str | list[Block] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: Sequence[ToolDefinition] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    cache_control: CacheControl | None = None

    def job(self) -> Job:
        turns = [InputMessage(role="system", content=self.system or []), *self.messages]
        blocks = [(turn.role, block) for turn in turns for block in _blocks(turn.content)]
        # Each cache breakpoint, with the number of blocks that it covers. Templates put tools in
        # or before the system prompt, so a breakpoint on a tool covers the system blocks.
        breakpoints = [(tool.cache_control, len(_blocks(turns[0].content))) for tool in self.tools]
        breakpoints += [(block.breakpoint, end) for end, (_, block) in enumerate(blocks, 1)]
        ends = {
            end: control
            for control, end in [*breakpoints, (self.cache_control, len(blocks))]
            if control
        }
        output_format, choice = self.output_config.format or self.output_format, self.tool_choice
        options = {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "json_schema": output_format and output_format.output_schema(),
            "keep_seconds": 3600 if any(control.ttl == "1h" for control in ends.values()) else 300,
        }
        chat = _messages(blocks)
        return Job(
            [chat],
            self.sampling() | options,
            tools=[tool.tool() for tool in self.tools],
            choice=choice.type if choice.type in ("auto", "none") else "required",
            chosen=choice.name if choice.type == "tool" else None,
            one_call=choice.disable_parallel_tool_use,
            continues=any(last["role"] == "assistant" and last["content"] for last in chat[-1:]),
            kept=(_messages(blocks[: max(ends)]) or [message("system", "")]) if ends else (),
            prefill_only=self.max_tokens == 0,
        )


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block(text=content)] if isinstance(content, str) else content


def _messages(blocks: Sequence[tuple[str, Block]]) -> list[Json]:
    """Merge (role, block) pairs into chat template messages."""
    messages: list[Json] = []
    for role, block in blocks:
        if block.type == "tool_result":
            result = "Error: " * block.is_error + text_of(block.content)
            messages.append(message("tool", result) | {"tool_call_id": block.tool_use_id})
        elif block.type not in (
            "thinking",
            "redacted_thinking",
        ):  # dropped: another model's reasoning
            if not messages or messages[-1]["role"] != role:
                messages.append(message(role, ""))
            if block.type == "tool_use":
                call = tool_call_entry(block.id, block.name, block.input)
                messages[-1].setdefault("tool_calls", []).append(call)
            else:
                messages[-1]["content"] += "\n" * bool(messages[-1]["content"]) + text_of([block])
    return messages


@router.post(f"{PATH}/count_tokens")
async def count_tokens(body: MessagesRequest, service: ServiceDep) -> Response:
    return json_response({"input_tokens": await service.count(body.job())})


@router.post(PATH)
async def create(body: MessagesRequest, caller: CallerDep, service: ServiceDep) -> Response:
    run = await service.start(body.job(), caller)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
    head |= {"model": run.model}
    if body.stream:
        return events(_events(run, head), PATH, named=True)
    await run.finish()
    (choice,) = run.choices
    content = [{"type": "text", "text": choice.text}] if choice.text else []
    return json_response(
        head
        | {"content": content + _tool_uses(choice), "usage": _usage(run)}
        | _stop_reason(choice)
    )


async def _events(run: Run, head: Json) -> AsyncIterator[Json]:
    initial: Json = {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(run),
    }
    yield {"type": "message_start", "message": head | initial}
    (choice,) = run.choices
    async for _, _, text in run:
        if text and text == choice.text:
            yield _block("start", 0, content_block={"type": "text", "text": ""})
        if text:
            yield _block("delta", 0, delta={"type": "text_delta", "text": text})
    if choice.text:
        yield _block("stop", 0)
    for index, use in enumerate(_tool_uses(choice), int(bool(choice.text))):
        yield _block("start", index, content_block=use | {"input": {}})
        arguments = json.dumps(use["input"])
        yield _block("delta", index, delta={"type": "input_json_delta", "partial_json": arguments})
        yield _block("stop", index)
    yield {"type": "message_delta", "delta": _stop_reason(choice), "usage": _usage(run)}
    yield {"type": "message_stop"}


def _block(event: str, index: int, **fields: Json) -> Json:
    return {"type": f"content_block_{event}", "index": index} | fields


def _tool_uses(choice: Choice) -> list[Json]:
    return [
        {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": call.arguments}
        for call in choice.calls
    ]


def _stop_reason(choice: Choice) -> Json:
    result = choice.result
    reason = "max_tokens" if result.finish_reason == "length" else "end_turn"
    reason = "tool_use" if choice.calls else "stop_sequence" if result.stop_string else reason
    return {"stop_reason": reason, "stop_sequence": result.stop_string}


def _usage(run: Run) -> Json:
    """Return the usage. Kept tokens that were not cache hits count as cache creation."""
    usage = run.usage
    created = max(0, usage.kept - usage.cached)
    return {
        "input_tokens": usage.prompt - usage.cached - created,
        "cache_creation_input_tokens": created,
        "cache_read_input_tokens": usage.cached,
        "moved_tokens": usage.moved,
        "exact": usage.exact,
        "output_tokens": usage.generated,
    }
