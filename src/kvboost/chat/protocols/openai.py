"""The conversation in an OpenAI Chat Completions request."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvboost.chat.conversation import Chat, ToolChoice
from kvboost.chat.protocols.fields import (
    Body,
    ChatFields,
    Content,
    Text,
    leave_out_hosted_tool,
    message,
    unsupported,
)
from kvboost.chat.tools import Json, Tool
from kvboost.checks import shown
from kvboost.errors import PromptError


class Function(Body):
    name: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False
    arguments: Any = ""  # set only in a tool call


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Sequence["ToolObject"] = ()


class ToolObject(Body):
    """A tool definition, a tool call or a tool choice, which all have this shape."""

    type: str = "function"
    id: Text = ""
    index: int = 0
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @property
    def is_empty(self) -> bool:
        return self.type == "function" and not self.function

    def checked(self) -> Function:
        """Return the function, rejecting any other type of tool."""
        if self.type != "function" or not self.function:
            raise unsupported(f"a tool of type {shown(self.type)} with no function")
        return self.function


class Message(Body):
    UNSUPPORTED: ClassVar = {"audio": (), "function_call": (), "images": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    name: str | None = None
    tool_calls: Sequence[ToolObject] = ()
    tool_call_id: Text = ""

    def plain(self) -> Json:
        """Return the message in the format of `transformers`."""
        functions = [(call.id, call.checked()) for call in self.tool_calls if not call.is_empty]
        calls = [{"id": id, "name": x.name, "arguments": x.arguments} for id, x in functions]
        content, thoughts = self.content, [self.reasoning_content or self.reasoning]
        if not isinstance(content, str):  # it may come from a provider that has thinking blocks
            blocks = [part for part in content if part.type == "thinking"]
            thoughts += [x for block in blocks if isinstance(x := block.thinking, str)]
            content = [part for part in content if not part.type.endswith("thinking")]
        return message(self.role, content or self.refusal) | {
            "name": self.name or None,
            "reasoning_content": "\n".join(filter(None, thoughts)),
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }


class OpenAIChat(ChatFields):
    UNSUPPORTED: ClassVar = {"function_call": ("none",), "functions": ()}

    messages: list[Message]
    tools: Sequence[ToolObject] = ()
    tool_choice: Literal["auto", "none", "required"] | ToolObject = "auto"
    parallel_tool_calls: bool = True

    def chat(self) -> Chat:
        tools = []
        for tool in self.tools:
            if tool.type in ("function", "custom"):
                if not (each := tool.checked()).name:
                    raise PromptError('the "function" of a tool needs a "name"')
                tools.append(Tool.named(each.name, each.description, each.parameters, each.strict))
            else:
                leave_out_hosted_tool(tool.type)
        return self.build_chat([each.plain() for each in self.messages], tools, self._choice())

    def _choice(self) -> ToolChoice:
        choice, one_call = self.tool_choice, not self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, None, one_call)
        allowed = choice.allowed_tools or AllowedTools(mode="required", tools=[choice])
        return ToolChoice(allowed.mode, tuple(x.checked().name for x in allowed.tools), one_call)
