"""Anthropic's Messages."""

import json
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from kvboost.checks import shown
from kvboost.server.job import Job, Tool
from kvboost.server.routes.common import (
    Asker,
    Body,
    Part,
    Sampled,
    Served,
    message,
    past_call,
    text_of,
)
from kvboost.server.routes.openai import Format
from kvboost.server.run import Choice, Run
from kvboost.server.wire import Json, answer, events, new_id, unsupported

router, PATH = APIRouter(), "/v1/messages"


class CacheControl(Body):
    ttl: Literal["5m", "1h"] = "5m"


class Block(Part):
    cache_control: CacheControl | None = None
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "str | list[Block]" = ""
    is_error: bool = False

    @property
    def mark(self) -> CacheControl | None:
        inner = [] if isinstance(self.content, str) else self.content
        return next(filter(None, [self.cache_control, *(each.mark for each in inner)]), None)


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Described(Body):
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


class Output(Body):
    UNSUPPORTED: ClassVar = {"effort": ("high",)}  # which is the default

    format: Format | None = None


class Messages(Sampled):
    UNSUPPORTED: ClassVar = {
        "container": (),
        "mcp_servers": (),
        "thinking": ({"type": "disabled"},),
    }

    messages: list[Turn] = Field(min_length=1)
    system: str | list[Block] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: Sequence[Described] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_config: Output = Output()
    output_format: Format | None = None
    cache_control: CacheControl | None = None

    def job(self) -> Job:
        turns = [Turn(role="system", content=self.system or []), *self.messages]
        blocks = [(turn.role, block) for turn in turns for block in _blocks(turn.content)]
        # Each mark, and how many blocks end with it. Tools stand in or before the system prompt.
        marks = [(tool.cache_control, len(_blocks(turns[0].content))) for tool in self.tools]
        marks += [(block.mark, end) for end, (_, block) in enumerate(blocks, 1)]
        ends = {end: mark for mark, end in [*marks, (self.cache_control, len(blocks))] if mark}
        wanted, choice = self.output_config.format or self.output_format, self.tool_choice
        own = {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "json_schema": wanted and wanted.wanted(),
            "keep_seconds": 3600 if any(mark.ttl == "1h" for mark in ends.values()) else 300,
        }
        chat = _messages(blocks)
        return Job(
            [chat],
            self.sampling() | own,
            tools=[each.tool() for each in self.tools],
            choice=choice.type if choice.type in ("auto", "none") else "required",
            chosen=choice.name if choice.type == "tool" else None,
            one_call=choice.disable_parallel_tool_use,
            continues=any(last["role"] == "assistant" and last["content"] for last in chat[-1:]),
            kept=(_messages(blocks[: max(ends)]) or [message("system", "")]) if ends else (),
            mute=self.max_tokens == 0,
        )


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block(text=content)] if isinstance(content, str) else content


def _messages(blocks: Sequence[tuple[str, Block]]) -> list[Json]:
    found: list[Json] = []
    for role, block in blocks:
        if block.type == "tool_result":
            result = "Error: " * block.is_error + text_of(block.content)
            found.append(message("tool", result) | {"tool_call_id": block.tool_use_id})
        elif block.type not in ("thinking", "redacted_thinking"):  # another model's
            if not found or found[-1]["role"] != role:
                found.append(message(role, ""))
            if block.type == "tool_use":
                call = past_call(block.id, block.name, block.input)
                found[-1].setdefault("tool_calls", []).append(call)
            else:
                found[-1]["content"] += "\n" * bool(found[-1]["content"]) + text_of([block])
    return found


@router.post(f"{PATH}/count_tokens")
async def count_tokens(body: Messages, service: Served) -> Response:
    return answer({"input_tokens": await service.count(body.job())})


@router.post(PATH)
async def create(body: Messages, caller: Asker, service: Served) -> Response:
    run = await service.start(body.job(), caller)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
    head |= {"model": run.model}
    if body.stream:
        return events(_events(run, head), PATH, named=True)
    await run.finish()
    (choice,) = run.choices
    content = [{"type": "text", "text": choice.text}] if choice.text else []
    return answer(head | {"content": content + _uses(choice), "usage": _usage(run)} | _stop(choice))


async def _events(run: Run, head: Json) -> AsyncIterator[Json]:
    begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(run)}
    yield {"type": "message_start", "message": head | begun}
    (choice,) = run.choices
    async for _, _, text in run:
        if text and text == choice.text:
            yield _block("start", 0, content_block={"type": "text", "text": ""})
        if text:
            yield _block("delta", 0, delta={"type": "text_delta", "text": text})
    if choice.text:
        yield _block("stop", 0)
    for index, use in enumerate(_uses(choice), int(bool(choice.text))):
        yield _block("start", index, content_block=use | {"input": {}})
        written = json.dumps(use["input"])
        yield _block("delta", index, delta={"type": "input_json_delta", "partial_json": written})
        yield _block("stop", index)
    yield {"type": "message_delta", "delta": _stop(choice), "usage": _usage(run)}
    yield {"type": "message_stop"}


def _block(event: str, index: int, **fields: Json) -> Json:
    return {"type": f"content_block_{event}", "index": index} | fields


def _uses(choice: Choice) -> list[Json]:
    return [
        {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": call.arguments}
        for call in choice.calls
    ]


def _stop(choice: Choice) -> Json:
    result = choice.result
    reason = "max_tokens" if result.finish_reason == "length" else "end_turn"
    reason = "tool_use" if choice.calls else "stop_sequence" if result.stop_string else reason
    return {"stop_reason": reason, "stop_sequence": result.stop_string}


def _usage(run: Run) -> Json:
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
