"""The Anthropic Messages API."""

from collections.abc import AsyncIterator, Iterator

from fastapi import Response

from kvboost.chat.protocols.anthropic import AnthropicChat, OutputConfig
from kvboost.results import DeltaKind, ReplyDelta, ToolCall
from kvboost.server.bodies import new_router
from kvboost.server.job import Job
from kvboost.server.routes.common import CallerDep, Format, SamplingBody, ServiceDep
from kvboost.server.run import Choice, Run
from kvboost.server.wire import Json, events, json_response, new_id

router, PATH = new_router(), "/v1/messages"
SIGNATURE = "kvboost"  # clients keep only signed thinking; nothing here checks a signature


class OutputConfigWithFormat(OutputConfig):
    format: Format = Format()


class MessagesRequest(SamplingBody, AnthropicChat):
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    output_config: OutputConfigWithFormat = OutputConfigWithFormat()
    output_format: Format = Format()

    def formats(self) -> list[Format]:
        return [self.output_config.format, self.output_format, *super().formats()]

    def job(self) -> Job:
        kept, seconds = self.marked_prefix(chat := self.chat())
        options = {"max_new_tokens": self.max_tokens, "stop": self.stop_sequences}
        return Job(
            [chat],
            self.sampling() | options | {"keep_seconds": seconds},
            kept=kept,
            prefill_only=self.max_tokens == 0,
            field_names=self.field_names(max_new_tokens="max_tokens", stop="stop_sequences"),
        )


@router.post(f"{PATH}/count_tokens")
async def count_tokens(body: MessagesRequest, caller: CallerDep, service: ServiceDep) -> Response:
    return json_response({"input_tokens": await service.count(body.chat, body.cache_salt, caller)})


@router.post(PATH)
async def create(body: MessagesRequest, caller: CallerDep, service: ServiceDep) -> Response:
    run = await service.start(body.job, caller)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": run.model}
    if body.stream:
        writer = EventWriter(run, head, body.max_tokens)
        return events(writer.events(), named=True, ping=writer.ping)
    await run.finish()
    (choice,) = run.choices
    content = [_whole_block(part) for part in choice.whole_parts()]
    reason = _stop_reason(choice, body.max_tokens)
    return json_response(head | {"content": content, "usage": _usage(run)} | reason)


class EventWriter:
    """Produces the events of one streamed message."""

    def __init__(self, run: Run, head: Json, max_tokens: int | None) -> None:
        self._run, self._head, self._max_tokens = run, head, max_tokens
        self._has_started = False
        self._index = -1
        self._open: DeltaKind | None = None  # the kind of text that the open block takes

    def ping(self) -> Json:
        """Return an event that breaks a silence."""
        if self._has_started:
            return {"type": "ping"}
        # Reuse is not known before the prefill ends, and the SDK never updates fields of our own.
        return self._start(_usage(self._run) | {"moved_tokens": None, "exact": None})

    async def events(self) -> AsyncIterator[Json]:
        async for _, delta in self._run:
            if not self._has_started:  # as late as pings allow, so that its usage shows the reuse
                yield self._start(_usage(self._run))
            for part in delta.parts if delta else ():
                for event in self._events_of(part):
                    yield event
        for event in self._close():
            yield event
        reason = _stop_reason(self._run.choices[0], self._max_tokens)
        yield {"type": "message_delta", "delta": reason, "usage": _usage(self._run)}
        yield {"type": "message_stop"}

    def _start(self, usage: Json) -> Json:
        self._has_started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {"type": "message_start", "message": self._head | empty | {"usage": usage}}

    def _events_of(self, part: ReplyDelta) -> Iterator[Json]:
        if part.kind is DeltaKind.CALL_FAILED:
            part = ReplyDelta(DeltaKind.CONTENT, part.text)
        if part.kind is not self._open:
            yield from self._close()
            if part.kind is DeltaKind.CALL_END:
                return
            self._index += 1
            self._open = DeltaKind.ARGUMENTS if part.call else part.kind
            empty = _whole_block(ReplyDelta(part.kind, call=part.call))
            empty |= {"signature": ""} if "signature" in empty else {}
            yield self._event("start", content_block=empty)
        if part.kind is DeltaKind.CONTENT:
            yield self._event("delta", delta={"type": "text_delta", "text": part.text})
        elif part.kind is DeltaKind.REASONING:
            yield self._event("delta", delta={"type": "thinking_delta", "thinking": part.text})
        elif part.kind is DeltaKind.ARGUMENTS:
            yield self._event(
                "delta", delta={"type": "input_json_delta", "partial_json": part.text}
            )

    def _close(self) -> Iterator[Json]:
        if self._open is DeltaKind.REASONING:
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        if self._open:
            yield self._event("stop")
        self._open = None

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": self._index} | fields


def _whole_block(part: ReplyDelta) -> Json:
    if part.call:
        return _tool_use(part.call)
    if part.kind is DeltaKind.REASONING:
        return {"type": "thinking", "thinking": part.text, "signature": SIGNATURE}
    return {"type": "text", "text": part.text}


def _tool_use(call: ToolCall) -> Json:
    use_id = "toolu" + call.id.removeprefix("call")
    return {"type": "tool_use", "id": use_id, "name": call.name, "input": call.arguments}


def _stop_reason(choice: Choice, max_tokens: int | None) -> Json:
    stop = choice.result.stop_string
    is_at_limit = max_tokens is not None and choice.result.generated_tokens >= max_tokens
    reasons = {
        "length": "max_tokens" if is_at_limit else "model_context_window_exceeded",
        "tool_calls": "tool_use",
    }
    reason = reasons.get(choice.finish_reason, "stop_sequence" if stop else "end_turn")
    return {"stop_reason": reason, "stop_sequence": stop}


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
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
