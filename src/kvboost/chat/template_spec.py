"""What a chat template can render, and how messages are handed to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kvboost.chat.conversation import Message
from kvboost.chat.tools import Json
from kvboost.results import ToolCall


class ToolsIn(Enum):
    """Where a template reads the tools from."""

    VARIABLE = auto()  # `tools`, as usual
    SYSTEM_MESSAGE_KEY = auto()  # JSON text under the system message's "tools", as Phi-4-mini does
    NOWHERE = auto()


@dataclass(frozen=True)
class TemplateSpec:
    """Each flag that is true names something that reaches the prompt whole and in its place."""

    system: bool = True
    system_before_any_ending: bool = True  # not only when a user message is last
    several_systems: bool = True  # at the start
    later_system: bool = True
    any_first_role: bool = True  # a chat need not open with a user message
    any_first_role_with_tools: bool = True  # some write the tools beside a user message
    chat_without_user: bool = True
    any_order: bool = True  # user and assistant messages need not alternate
    empty_content: bool = True

    tools: ToolsIn = ToolsIn.VARIABLE
    calls: bool = True
    content_with_calls: bool = True
    parallel_calls: bool = True
    unanswered_calls: bool = True
    results: bool = True
    results_without_calls: bool = True

    needs_content_parts: bool = False  # in place of a string, as some vision models' do
    needs_short_ids: bool = False  # of nine letters and digits
    needs_null_content: bool = False  # beside calls
    needs_string_arguments: bool = False
    writes_json_arguments: bool = False

    reasoning_key: str | None = "reasoning_content"
    reasoning_without_calls: bool = True  # in an earlier message of the current turn
    # With thinking off, the prompt ends in an empty thought, which a later prompt then lacks unless
    # the message's reasoning is a newline. Qwen3's template does this.
    needs_blank_reasoning: bool = False
    thinking_switches: tuple[str, ...] = ()  # the variables that turn thinking on and off
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that it accepts

    def to_dicts(self, messages: Sequence[Message]) -> list[Json]:
        """Convert messages to the dictionaries that this template expects."""
        return [self._to_dict(message) for message in messages]

    def _to_dict(self, message: Message) -> Json:
        result: Json = {"role": message.role, "content": message.content} | message.extra
        if self.needs_content_parts:
            result["content"] = [{"type": "text", "text": message.content}]
        if message.reasoning and self.reasoning_key:
            result[self.reasoning_key] = message.reasoning
        if message.call_id:
            result["tool_call_id"] = message.call_id
        if message.calls:
            result["tool_calls"] = [self._call_to_dict(call) for call in message.calls]
            if self.needs_null_content and not message.content:
                result["content"] = None
        return result

    def _call_to_dict(self, call: ToolCall) -> Json:
        arguments = call.arguments_json if self.needs_string_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"type": "function", "id": call.id, "function": function}


# Any template that can render alternating user and assistant messages meets this spec.
PLAIN_TEXT = TemplateSpec(
    system=False,
    several_systems=False,
    later_system=False,
    any_first_role=False,
    any_order=False,
    empty_content=False,
    tools=ToolsIn.NOWHERE,
    calls=False,
    results=False,
    reasoning_key=None,
)
