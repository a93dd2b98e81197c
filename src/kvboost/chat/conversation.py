"""A validated chat: the one form that Python calls, HTTP requests and prompt files all become."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from kvboost.chat.calls import earlier_call
from kvboost.chat.tools import Json, Tool
from kvboost.checks import Must, checked, flag, json_object
from kvboost.errors import OptionError, PromptError
from kvboost.results import ToolCall

REASONING_KEYS = "reasoning_content", "reasoning", "thinking"  # clients and templates differ
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
# Claude Code opens its system prompt with this line, which differs in each conversation.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool result answers
    extra: Json = field(default_factory=dict)  # other keys, which reach the template as they are

    @classmethod
    def of(cls, value: Any, index: int) -> Self:
        """Validate a message in the format of `transformers`. `index` is for error messages."""
        if not isinstance(value, Mapping) or not isinstance(role := value.get("role"), str):
            raise PromptError(f'message {index} needs a "role" and a "content"')
        content = value.get("content")
        if content is None and role in ("assistant", "tool"):
            content = ""
        parts = [{"text": content}] if isinstance(content, str) else content
        if not isinstance(parts, list) or not all(
            isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts
        ):
            raise PromptError(f'the "content" of message {index} must be a string or parts of text')
        texts = [part["text"] for part in parts]
        text = "".join(map(without_billing_header, texts) if role == "system" else texts)
        # A broken character in a tool's output must not end the chat, so rendering replaces it.
        text = text if role in ("assistant", "tool") else checked_text(text)
        thoughts = (value[key] for key in REASONING_KEYS if isinstance(value.get(key), str))
        known = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}
        return cls(
            role,
            text,
            next(filter(None, thoughts), ""),
            _calls(value.get("tool_calls") or [], index),
            str(value.get("tool_call_id") or ""),
            {key: item for key, item in value.items() if key not in known and item is not None},
        )


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the only tools that may be called
    one_call: bool = False  # parallel calls are disabled


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    template_kwargs: Json = field(default_factory=dict)
    continues: bool = False  # the model continues the final message instead of answering it
    # These two are hints, which each template gets under the names and values that it knows.
    thinking: bool | None = None
    effort: str | None = None

    @classmethod
    def of(
        cls,
        messages: Iterable[Any],
        tools: Any = None,
        chat_template_kwargs: Any = None,
        continue_final_message: Any = None,
        **fields: Any,
    ) -> Self:
        """Validate a chat that is given as to `apply_chat_template`."""
        if not isinstance(tools, list | tuple | None):
            raise OptionError(f"tools must be a list, not {type(tools).__name__}")
        variables = checked("chat_template_kwargs", chat_template_kwargs or {}, _variables)
        continues = checked("continue_final_message", continue_final_message or False, flag)
        parsed = tuple(Message.of(message, index) for index, message in enumerate(messages))
        described = tuple(map(Tool.of, tools or ()))
        return cls(parsed, described, template_kwargs=variables, continues=continues, **fields)

    def __post_init__(self) -> None:
        if self.continues and self.messages and self.messages[-1].calls:
            raise PromptError("continue_final_message cannot continue a message with tool_calls")
        if self.tool_choice.mode == "required" and not self.callable:
            raise PromptError("tool_choice asks for a tool that is not among the tools")

    @property
    def callable(self) -> dict[str, Tool]:
        """The tools that the tool choice allows the model to call, by name."""
        names = () if self.tool_choice.mode == "none" else self.tool_choice.names
        return {tool.name: tool for tool in self.tools if names is None or tool.name in names}


def without_billing_header(text: str) -> str:
    return _BILLING_HEADER.sub("", text)


def checked_text(text: str) -> str:
    """Return the text unchanged, or raise `PromptError` if it holds a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = ascii(text[error.start])
        raise PromptError(f"the prompt holds {bad}, which is not valid Unicode") from None
    return text


def _variables(value: Any) -> Json:
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return dict(value)
    raise Must("a mapping from names to values")


def _calls(values: Any, index: int) -> tuple[ToolCall, ...]:
    calls = []
    for value in values if isinstance(values, Sequence) else [None]:
        if isinstance(value, ToolCall):
            calls.append(value)
            continue
        call: Any = value
        function = call.get("function", call) if isinstance(call, Mapping) else None
        try:
            if not isinstance(function, Mapping):
                raise Must
            arguments = function.get("arguments")
            if not isinstance(arguments, str):
                arguments = json.loads(json_object({"": arguments}))[""]
        except Must:
            raise PromptError(
                f'the "tool_calls" of message {index} must be a list of calls with JSON arguments'
            ) from None
        name = str(function.get("name") or "")
        calls.append(earlier_call(str(call.get("id") or ""), name, arguments))
    return tuple(calls)
