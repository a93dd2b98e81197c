"""Writes a reply as the output items and the stream events of the Responses API."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from itertools import count

from kvboost.api import TokenDelta
from kvboost.chat.protocols.responses import OfferedTool, packed_reasoning
from kvboost.results import DeltaKind, ReplyDelta, ToolCall
from kvboost.server.routes import openai
from kvboost.server.run import Run
from kvboost.server.service import Service
from kvboost.server.wire import APIError, Json, new_id

# For each type of item: the prefix of its ids, and the name of the events for its text.
_ITEMS = {
    "message": ("msg_", "response.output_text"),
    "reasoning": ("rs_", "response.reasoning_text"),
    "function_call": ("fc_", "response.function_call_arguments"),
    "custom_tool_call": ("ctc_", "response.custom_tool_call_input"),
}


class EventWriter:
    """Produces one response. At most one of its items is open at a time.

    With `packs_reasoning`, reasoning items get an `encrypted_content`. `finished` is called with
    the whole response before the client can see it.
    """

    def __init__(
        self,
        service: Service,
        run: Run,
        head: Json,
        tools: Mapping[str, OfferedTool],
        packs_reasoning: bool,
        finished: Callable[[Json], None],
    ) -> None:
        self._service, self._run, (self._choice,) = service, run, run.choices
        self._head, self._tools = head, tools
        self._packs_reasoning, self._finished = packs_reasoning, finished
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Json = {}  # the open one
        self._texts: list[str] = []  # of the open item
        self._logprobs: list[Json] = []  # of the open item
        self._scored = 0  # how many of the choice's tokens have had their logprobs written

    def ping(self) -> Json:
        """Return an event that breaks a silence. Codex's idle timer does not see SSE comments."""
        return self._numbered(self._progress("in_progress"))

    async def events(self) -> AsyncIterator[Json]:
        yield self._numbered(self._progress("created"))
        yield self.ping()
        try:
            async for _, delta in self._run:
                for part in delta.parts if delta else ():
                    for event in self._events_of(part):
                        yield self._numbered(event)
        except Exception as error:  # Codex reads this event, and the SDKs the "error" after it
            failure, event = APIError.of(error), self._progress("failed")
            details = {"code": "server_error", "message": failure.message}
            event["response"] |= {"status": "failed", "error": details}
            yield self._numbered(event)
            raise failure from None
        for event in self._final_events():
            yield self._numbered(event)

    async def whole(self) -> Json:
        """Return the finished response, for a request that does not stream."""
        await self._run.finish()
        for part in self._choice.whole_parts():
            if part.call:
                self._open_call(part.call)
            list(self._events_of(part))
        return dict([*self._final_events()][-1]["response"])

    def _events_of(self, part: ReplyDelta) -> Iterator[Json]:
        if part.kind is DeltaKind.CALL_START and part.call:
            yield from self._open_call(part.call)
        elif part.kind is DeltaKind.CALL_END and part.call:
            self._texts = [part.call.arguments_json]
            if self._item["type"] == "custom_tool_call":
                values = part.call.arguments
                self._texts = [str(values.get("input", next(iter(values.values()), "")))]
                yield self._text_event("delta", delta=self._texts[0])
            yield from self._close("completed")
        elif part.kind is DeltaKind.CALL_FAILED:
            yield from self._close("incomplete")
            yield from self._events_of(ReplyDelta(DeltaKind.CONTENT, part.text))
        elif part.kind is not DeltaKind.ARGUMENTS or self._item["type"] == "function_call":
            kind = {DeltaKind.CONTENT: "message", DeltaKind.REASONING: "reasoning"}.get(part.kind)
            if kind and self._item.get("type") != kind:
                yield from self._open(kind)
            self._texts.append(part.text)
            scores = {"logprobs": self._new_logprobs()} if kind == "message" else {}
            yield self._text_event("delta", delta=part.text, **scores)

    def _open_call(self, call: ToolCall) -> list[Json]:
        tool = self._tools[call.name]
        fields = {"call_id": call.id, "name": tool.definition.name}
        fields |= {"namespace": tool.namespace} if tool.namespace else {}
        return self._open(
            "custom_tool_call" if tool.definition.type == "custom" else "function_call", **fields
        )

    def _open(self, kind: str, **fields: str) -> list[Json]:
        events = self._close("completed")
        self._item = {"id": new_id(_ITEMS[kind][0]), "type": kind} | fields
        self._texts, self._logprobs = [], []
        item = self._item_json("in_progress")
        events.append(
            self._item_event("added", item | ({"content": []} if "content" in item else {}))
        )
        if "content" in item:
            events.append(self._part_event("added", item))
        return events

    def _close(self, status: str) -> list[Json]:
        if not self._item:
            return []
        item = self._item_json(status)
        if "content" in item:
            (part,) = item["content"]
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [self._text_event("done", **whole), self._part_event("done", item)]
        else:
            whole = {name: item[name] for name in ("name", "arguments", "input") if name in item}
            events = [self._text_event("done", **whole)]
        events.append(self._item_event("done", item))
        self._output.append(item)
        self._item = {}
        return events

    def _item_json(self, status: str) -> Json:
        item, text = self._item | {"status": status}, "".join(self._texts)
        if item["type"] == "message":
            part = {"type": "output_text", "text": text, "annotations": []}
            return item | {"role": "assistant", "content": [part | {"logprobs": [*self._logprobs]}]}
        if item["type"] == "reasoning":
            item |= {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            packs = self._packs_reasoning and text
            return item | ({"encrypted_content": packed_reasoning(text)} if packs else {})
        return item | {"arguments" if item["type"] == "function_call" else "input": text}

    def _final_events(self) -> Iterator[Json]:
        status = "incomplete" if self._choice.finish_reason == "length" else "completed"
        if not self._output and not self._item:
            yield from self._open("message")
        if self._item.get("type") == "message":
            self._new_logprobs()
        yield from self._close(status)
        usage = self._run.usage
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        response = self._head | {
            "status": status,
            "output": self._output,
            "incomplete_details": details,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": openai.reuse(usage) | {"cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        self._finished(response)
        yield {"type": f"response.{status}", "response": response}

    def _new_logprobs(self) -> list[Json]:
        deltas: Sequence[TokenDelta] = self._choice.deltas[self._scored :]
        self._scored += len(deltas)
        scores = [openai.token_logprob(self._service, x.logprob) for x in deltas if x.logprob]
        self._logprobs += scores
        return scores

    def _progress(self, name: str) -> Json:
        """Return an event with the output so far, since the Node SDK overwrites its copy."""
        output = [*self._output, *([self._item_json("in_progress")] if self._item else [])]
        response: Json = self._head | {"status": "in_progress", "output": output, "usage": None}
        return {"type": f"response.{name}", "response": response}

    def _item_event(self, name: str, item: Json) -> Json:
        return {
            "type": f"response.output_item.{name}",
            "output_index": len(self._output),
            "item": item,
        }

    def _part_event(self, name: str, item: Json) -> Json:
        return {"type": f"response.content_part.{name}", "part": item["content"][0]} | self._place()

    def _text_event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"{_ITEMS[self._item['type']][1]}.{name}"} | self._place() | fields

    def _place(self) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        return place | ({} if "call_id" in self._item else {"content_index": 0})

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}
