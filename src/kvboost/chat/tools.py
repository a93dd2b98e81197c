"""Tools in a prompt, and calls in a reply."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvboost.checks import nests_too_deeply

OPENING, CLOSING = "<tool_call>", "</tool_call>"
BETWEEN_CALLS = re.compile(rf"(\s|;|{OPENING}|{CLOSING})*")
INSTRUCTIONS = """You can call these tools:
<tools>{tools}</tools>
To call some, reply with only:
<tool_call>[{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}]</tool_call>
If no tool is needed, answer in plain text."""

Message = dict[str, Any]
ArgumentTest = Callable[[dict[str, Any]], bool]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


def with_tools_described(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """For a chat template that knows nothing of tools."""
    text = INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def with_calls_as_text(message: Message) -> Message:
    """For a chat template that knows nothing of calls and their results."""
    content = message["content"]
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{content}</tool_response>"}
    if calls := message.get("tool_calls"):
        written = json.dumps([call.get("function", call) for call in calls], ensure_ascii=False)
        return {"role": message["role"], "content": f"{content}{OPENING}{written}{CLOSING}"}
    return message


class CallReader:
    """Passes a reply's text on, but holds back what may be calls until the reply ends.

    Calls are JSON, after <tool_call> as Qwen and SmolLM write them, or as the whole reply as Llama
    and Mistral do. What does not turn out to be calls of the given tools is text after all.
    """

    def __init__(self, tools: Mapping[str, ArgumentTest]) -> None:
        self._tools, self._held = tools, ""
        self._began = False

    def add(self, text: str) -> str:
        text = self._held + text
        if not self._tools:
            return text
        if not self._began and text.lstrip()[:1] in "{[":
            end = 0
        elif (end := text.find(OPENING)) < 0:
            starts = range(max(0, len(text) - len(OPENING)), len(text) + 1)
            end = next(at for at in starts if OPENING.startswith(text[at:]))
        end = len(text[:end].rstrip())  # space before a call is not text
        self._began, self._held = self._began or end > 0, text[end:]
        return text[:end]

    def finish(self) -> tuple[str, list[Call]]:
        calls: list[Call] = []
        rest = self._held
        if nests_too_deeply(rest.encode()):
            return rest, []
        decoder, closed = json.JSONDecoder(parse_constant=_finite, parse_float=_finite), None
        try:
            while rest := BETWEEN_CALLS.sub("", rest, 1):
                value, end = decoder.raw_decode(rest)
                calls += map(self._call, value if isinstance(value, list) else [value])
                rest = rest[end:].lstrip()
                if calls and rest.startswith(CLOSING):
                    closed = rest.removeprefix(CLOSING), calls.copy()
        except ValueError:
            return closed or (self._held, [])
        return "" if calls else self._held, calls

    def _call(self, value: Any) -> Call:
        if isinstance(value, Mapping) and isinstance(name := value.get("name"), str):
            arguments = value.get("arguments", value.get("parameters", {}))
            if name in self._tools and isinstance(arguments, dict) and self._tools[name](arguments):
                return Call(name, arguments)
        raise ValueError("not a call")


def _finite(written: str) -> float:
    if math.isfinite(number := float(written)):
        return number
    raise ValueError("JSON has no such number")
