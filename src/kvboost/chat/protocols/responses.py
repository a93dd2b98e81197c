"""The conversation in an OpenAI Responses request."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from kvboost.chat.conversation import Chat, ToolChoice
from kvboost.chat.hints import log_ignored
from kvboost.chat.protocols.fields import (
    Body,
    ChatFields,
    Content,
    Text,
    append_text,
    leave_out_hosted_tool,
    message,
    text_of,
    unsupported,
)
from kvboost.chat.tools import Json, Tool
from kvboost.checks import shown
from kvboost.errors import PromptError

DEFAULT_NAMESPACE = "functions"
# A custom tool takes free text, and is offered to the model as a function of one string.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
}
_PACKED = "kvboost:"


class ToolDefinition(Body):
    """A function, a custom tool, a namespace of tools or a hosted tool. A tool choice is alike."""

    model_config = ConfigDict(extra="allow")

    type: str = "function"
    name: str = ""
    namespace: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False
    format: Json = Field(default_factory=dict)
    tools: Sequence["ToolDefinition"] = ()
    mode: Literal["auto", "required"] = "auto"

    @property
    def grammar(self) -> str:
        return str(self.format.get("definition", "")) if self.type == "custom" else ""


@dataclass(frozen=True)
class OfferedTool:
    """A tool under the flat name that the model sees, and the name that the client knows."""

    definition: ToolDefinition
    namespace: str = ""
    about_namespace: str = ""

    @property
    def flat_name(self) -> str:
        return _flat_name(self.namespace, self.definition.name)

    def tool(self) -> Tool:
        given = self.definition
        description = "\n\n".join(filter(None, [self.about_namespace, given.description]))
        if given.type != "custom":
            return Tool.named(self.flat_name, description, given.parameters, given.strict)
        if given.grammar:
            log_ignored("the grammar of a custom tool, except to show it to the model")
            description += f"\n\nThe input must follow this grammar:\n{given.grammar}"
        return Tool.named(self.flat_name, description, _CUSTOM_PARAMETERS)


class Item(Body):
    """An input item: a message, reasoning, a call, a call's output, or more tools."""

    model_config = ConfigDict(extra="allow")

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    summary: Content = ""
    encrypted_content: str = ""
    status: str = ""
    call_id: Text = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: Any = ""
    output: Content = ""
    tools: Sequence[ToolDefinition] = ()

    @property
    def is_reference(self) -> bool:
        is_bare = self.type == "message" and not self.model_fields_set & {"content", "role"}
        return self.type == "item_reference" or is_bare


class ResponsesChat(ChatFields):
    UNSUPPORTED: ClassVar = {"conversation": (), "prompt": ()}

    input: str | list[Item] = ""
    instructions: str | None = None
    tools: Sequence[ToolDefinition] = ()
    tool_choice: Literal["auto", "none", "required"] | ToolDefinition = "auto"
    parallel_tool_calls: bool = True

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(content=self.input)] if "input" in self.model_fields_set else []
        return self.input

    def offered(self, items: Sequence[Item]) -> dict[str, OfferedTool]:
        """Return the tools by their flat names. Some of them may have come as input items."""
        definitions = [*self.tools, *(tool for item in items for tool in item.tools)]
        return {tool.flat_name: tool for tool in _flattened(definitions)}

    def chat(self, items: Sequence[Item] | None = None) -> Chat:
        """Return the chat. `items` is the whole input, if stored items belong to it."""
        items = self.items if items is None else items
        offered = self.offered(items)
        messages = [message("system", self.instructions)] if self.instructions else []
        answered = {item.call_id for item in items if item.type.endswith("_output")}
        for item in items:
            # A call that broke off in a stream is followed by its text, which replaces it.
            if item.status != "incomplete" or not item.call_id or item.call_id in answered:
                _add_item(messages, item)
        chat = self.build_chat(messages, [each.tool() for each in offered.values()], self._choice())
        if chat.tool_choice.mode == "required" and all(
            offered[name].definition.grammar for name in chat.callable
        ):
            raise unsupported("a tool_choice that forces a custom tool with a grammar")
        return chat

    def _choice(self) -> ToolChoice:
        choice, one_call = self.tool_choice, not self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, None, one_call)
        if choice.type == "allowed_tools":
            names = tuple(_flat_name(x.namespace, x.name) for x in choice.tools)
            return ToolChoice(choice.mode, names, one_call)
        if choice.type not in ("function", "custom"):
            raise unsupported(f"a tool_choice of type {shown(choice.type)}")
        return ToolChoice("required", (_flat_name(choice.namespace, choice.name),), one_call)


def packed_reasoning(text: str) -> str:
    """Return the `encrypted_content` of reasoning, for clients that send back nothing else of it.

    It is only encoded, since the same text stands beside it in the clear.
    """
    return _PACKED + base64.b64encode(text.encode()).decode()


def _reasoning_of(item: Item) -> str:
    if not (text := text_of(item.content)) and item.encrypted_content.startswith(_PACKED):
        with suppress(ValueError):
            text = base64.b64decode(item.encrypted_content.removeprefix(_PACKED)).decode()
    return text or text_of(item.summary)


def _flat_name(namespace: str, name: str) -> str:
    return name if namespace in ("", DEFAULT_NAMESPACE) else f"{namespace.rstrip('_')}__{name}"


def _flattened(tools: Sequence[ToolDefinition]) -> Iterator[OfferedTool]:
    for tool in tools:
        is_group = tool.type == "namespace"
        about = tool.description  # of a namespace, which is shown once, with its first tool
        for member in tool.tools if is_group else [tool]:
            if member.type not in ("function", "custom"):
                leave_out_hosted_tool(member.type)
            elif not member.name:
                raise PromptError('a tool needs a "name" beside its "type" in the Responses API')
            elif is_group:
                yield OfferedTool(member, tool.name, about)
                about = ""
            else:
                yield OfferedTool(member)


def _add_item(messages: list[Json], item: Item) -> None:
    """Add an item to the messages. The items of one reply become one assistant message."""

    def reply(*, after_text: bool = True) -> Json:
        last = messages[-1] if messages else {}
        goes_on = after_text or not last.get("content") or "tool_calls" in last
        if last.get("role") != "assistant" or not goes_on:
            messages.append(message("assistant", ""))
        return messages[-1]

    if item.is_reference:
        raise unsupported("a reference to an item that is not stored")
    if item.type == "message" and item.role == "assistant":
        append_text(reply(after_text=False), "content", text_of(item.content))
    elif item.type == "message":
        messages.append(message(item.role, item.content))
    elif item.type == "reasoning":
        if text := _reasoning_of(item):
            append_text(reply(after_text=False), "reasoning_content", text)
    elif item.type in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        name = _flat_name(item.namespace, item.name)
        call = {"id": item.call_id, "name": name, "arguments": arguments}
        reply().setdefault("tool_calls", []).append(call)
    elif item.type in ("function_call_output", "custom_tool_call_output"):
        messages.append(message("tool", item.output) | {"tool_call_id": item.call_id})
    elif item.type.endswith(("_call", "_output")):  # of a hosted tool, at another provider
        text = json.dumps(item.model_dump(exclude_unset=True), ensure_ascii=False)
        messages.append(message("assistant" if item.type.endswith("_call") else "user", text))
    elif item.type != "additional_tools":
        raise unsupported(f"input of type {shown(item.type)}")
