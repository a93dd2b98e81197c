"""The conversation in an Anthropic Messages request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from kvboost.chat.conversation import Chat, ToolChoice, without_billing_header
from kvboost.chat.protocols.fields import (
    AsParts,
    Body,
    ChatFields,
    Part,
    append_text,
    joined,
    leave_out_hosted_tool,
    message,
    text_of,
    unsupported,
)
from kvboost.chat.tools import Json, Tool
from kvboost.checks import shown


class CacheControl(Body):
    type: str = "ephemeral"
    ttl: Literal["5m", "1h"] = "5m"


class Block(Part):
    """A content block: text, thinking, a tool use or a tool result."""

    cache_control: CacheControl | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Annotated["str | list[Block]", AsParts] = ""
    is_error: bool = False
    status: Any = None  # on a tool result, "failed" means the same as `is_error`

    @property
    def breakpoint(self) -> CacheControl | None:
        """The `cache_control` of this block or of the first nested block that has one."""
        inner = [] if isinstance(self.content, str) else self.content
        return next(
            filter(None, [self.cache_control, *(block.breakpoint for block in inner)]), None
        )


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | list[Block], AsParts] = ""


class ToolDefinition(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = Field(default_factory=dict)
    strict: bool = False
    cache_control: CacheControl | None = None


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Body):
    effort: str | None = None


class AnthropicChat(ChatFields):
    messages: list[InputMessage] = Field(min_length=1)
    system: str | list[Block] = ""
    tools: Sequence[ToolDefinition] = ()
    tool_choice: Choice = Choice()
    output_config: OutputConfig = OutputConfig()
    cache_control: CacheControl | None = None

    def chat(self) -> Chat:
        """Return the chat. A final assistant message with text is continued."""
        tools, choice = [], self.tool_choice
        for tool in self.tools:
            if tool.type == "custom":
                tools.append(
                    Tool.named(tool.name, tool.description, tool.input_schema, tool.strict)
                )
            elif choice.type == "tool" and choice.name == tool.name:
                raise unsupported(f"a tool of type {shown(tool.type)}")
            else:
                leave_out_hosted_tool(tool.type)
        messages = _messages(self._blocks())
        last = messages[-1] if messages else {}
        return self.build_chat(
            messages,
            tools,
            ToolChoice(
                choice.type if choice.type in ("auto", "none") else "required",
                (choice.name,) if choice.type == "tool" else None,
                choice.disable_parallel_tool_use,
            ),
            continues=last.get("role") == "assistant"
            and bool(last["content"])
            and "tool_calls" not in last,
            effort=self.output_config.effort,
        )

    def marked_prefix(self, chat: Chat) -> tuple[Chat | None, int]:
        """Return the chat up to its last `cache_control`, and for how many seconds to keep it."""
        blocks, num_system = self._blocks(), len(self._system())
        # Each breakpoint, with the number of blocks that it covers. Templates put tools in or
        # before the system prompt, so a breakpoint on a tool covers the system blocks.
        breakpoints = [(tool.cache_control, num_system) for tool in self.tools]
        breakpoints += [(block.breakpoint, end) for end, (_, block) in enumerate(blocks, 1)]
        breakpoints.append((self.cache_control, len(blocks)))
        if not (ends := {end: control for control, end in breakpoints if control}):
            return None, 300
        prefix = Chat.of(map(joined, _messages(blocks[: max(ends)]) or [message("system", "")]))
        seconds = 3600 if any(control.ttl == "1h" for control in ends.values()) else 300
        return replace(chat, messages=prefix.messages, continues=False), seconds

    def _system(self) -> list[Block]:
        blocks = _as_blocks(self.system or [])
        return [block for block in blocks if without_billing_header(block.text) or not block.text]

    def _blocks(self) -> list[tuple[str, Block]]:
        turns = [(turn.role, x) for turn in self.messages for x in _as_blocks(turn.content)]
        return [("system", block) for block in self._system()] + turns


def _as_blocks(content: str | list[Block]) -> list[Block]:
    return [Block(text=content)] if isinstance(content, str) else content


def _messages(blocks: Sequence[tuple[str, Block]]) -> list[Json]:
    """Merge (role, block) pairs into messages in the format of `transformers`."""
    messages: list[Json] = []
    for role, block in blocks:
        if block.type == "tool_result":
            has_failed = block.is_error or block.status == "failed"
            result = "Error: " * has_failed + text_of(block.content)
            messages.append(message("tool", result) | {"tool_call_id": block.tool_use_id})
        elif block.type != "redacted_thinking":  # which only its provider can read
            if not messages or messages[-1]["role"] != role:
                messages.append(message(role, ""))
            if block.type == "tool_use":
                call = {"id": block.id, "name": block.name, "arguments": block.input}
                messages[-1].setdefault("tool_calls", []).append(call)
            elif block.type == "thinking":
                append_text(messages[-1], "reasoning_content", block.thinking)
            else:
                append_text(messages[-1], "content", block.as_text())
    return messages
