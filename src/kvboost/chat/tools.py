"""Tool calling: describes tools in the prompt, and parses tool calls from the output."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvboost.checks import nests_too_deeply

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
BETWEEN_CALLS = re.compile(rf"(\s|;|{OPEN_TAG}|{CLOSE_TAG})*")
INSTRUCTIONS = """You can call these tools:
<tools>{tools}</tools>
To call some, reply with only:
<tool_call>[{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}]</tool_call>
If no tool is needed, answer in plain text."""

Message = dict[str, Any]
ArgumentValidator = Callable[[dict[str, Any]], bool]


@dataclass(frozen=True)
class Call:
    """A tool call parsed from the model's output."""

    name: str
    arguments: dict[str, Any]


def with_tools_described(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """Describe the tools in the system message, for a chat template without tool support."""
    text = INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def with_calls_as_text(message: Message) -> Message:
    """Rewrite a tool call or tool result as plain text, for a template without tool support."""
    content = message["content"]
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{content}</tool_response>"}
    if calls := message.get("tool_calls"):
        serialized = json.dumps([call.get("function", call) for call in calls], ensure_ascii=False)
        return {"role": message["role"], "content": f"{content}{OPEN_TAG}{serialized}{CLOSE_TAG}"}
    return message


class ToolCallParser:
    """Streaming tool call parser.

    It passes text through, but holds back possible calls until the output ends.

    Calls are JSON: after <tool_call> as Qwen and SmolLM write them, or as the whole output as Llama
    and Mistral do. Anything that is not a valid call of one of `tools` is returned as text.
    """

    def __init__(self, tools: Mapping[str, ArgumentValidator]) -> None:
        self._tools, self._held = tools, ""
        self._emitted_text = False

    def add(self, text: str) -> str:
        """Append a text delta and return the text that cannot be part of a call."""
        text = self._held + text
        if not self._tools:
            return text
        if not self._emitted_text and text.lstrip()[:1] in "{[":
            end = 0
        elif (end := text.find(OPEN_TAG)) < 0:
            starts = range(max(0, len(text) - len(OPEN_TAG)), len(text) + 1)
            end = next(at for at in starts if OPEN_TAG.startswith(text[at:]))
        end = len(text[:end].rstrip())  # whitespace before a call is not content
        self._emitted_text, self._held = self._emitted_text or end > 0, text[end:]
        return text[:end]

    def finish(self) -> tuple[str, list[Call]]:
        """Parse the held-back text, and return the remaining text and the calls."""
        calls: list[Call] = []
        rest = self._held
        if nests_too_deeply(rest.encode()):
            return rest, []
        decoder, closed = (
            json.JSONDecoder(parse_constant=_parse_finite, parse_float=_parse_finite),
            None,
        )
        try:
            while rest := BETWEEN_CALLS.sub("", rest, 1):
                value, end = decoder.raw_decode(rest)
                calls += map(self._call, value if isinstance(value, list) else [value])
                rest = rest[end:].lstrip()
                if calls and rest.startswith(CLOSE_TAG):
                    closed = rest.removeprefix(CLOSE_TAG), calls.copy()
        except ValueError:
            return closed or (self._held, [])
        return "" if calls else self._held, calls

    def _call(self, value: Any) -> Call:
        if isinstance(value, Mapping) and isinstance(name := value.get("name"), str):
            arguments = value.get("arguments", value.get("parameters", {}))
            if name in self._tools and isinstance(arguments, dict) and self._tools[name](arguments):
                return Call(name, arguments)
        raise ValueError("not a call")


def _parse_finite(literal: str) -> float:
    if math.isfinite(number := float(literal)):
        return number
    raise ValueError("JSON has no such number")
