"""Converts one record of a prompt file to a prompt, as the server would read it as a request."""

from typing import Any

from pydantic import ValidationError

from kvboost.chat.calls import parse_json
from kvboost.chat.conversation import REASONING_KEYS, Chat, checked_text
from kvboost.chat.infill import Infill
from kvboost.chat.prompts import Prompt
from kvboost.chat.protocols.anthropic import AnthropicChat
from kvboost.chat.protocols.fields import ChatFields, first_problem
from kvboost.chat.protocols.openai import OpenAIChat
from kvboost.chat.protocols.responses import ResponsesChat
from kvboost.checks import shown
from kvboost.errors import PromptError

_PROMPT_KEYS = "messages", "prompt", "input", "conversations"
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_ANTHROPIC_BLOCKS = "tool_use", "tool_result", "thinking", "redacted_thinking"


def is_message(record: Any) -> bool:
    keys = record.keys() if isinstance(record, dict) else set()
    return ("role" in keys or {"from", "value"} <= keys) and not keys & set(_PROMPT_KEYS)


def prompt_of(record: Any) -> Prompt:
    """Read a string, a list of token ids or messages, a ShareGPT record, or a request's body.

    The body may be wrapped as a line of an OpenAI or an Anthropic batch.
    """
    body: Any = {"prompt": record}
    if isinstance(record, dict):
        is_wrapped = "params" in record and not record.keys() & set(_PROMPT_KEYS)
        body = record.get("body", record["params"] if is_wrapped else record)
    keys = [key for key in _PROMPT_KEYS if isinstance(body, dict) and body.get(key)]
    # Beside "messages" or "prompt", the other keys are further columns of a dataset.
    keys = [key for key in keys if key in ("messages", "prompt")] or keys
    if len(keys) != 1 or not isinstance(prompt := body[keys[0]], str | list):
        raise PromptError(
            'expected a string that is not empty, or an object with either "prompt", "messages", '
            '"input" or "conversations"'
        )
    if keys == ["input"]:
        if "instruction" in body:
            raise PromptError('give the whole text as "prompt", not "instruction" and "input"')
        return _request(ResponsesChat, body)
    if isinstance(prompt, str):
        if keys != ["prompt"]:
            raise PromptError(f'"{keys[0]}" must be a list; give a string as "prompt"')
        if isinstance(suffix := body.get("suffix"), str) and suffix:
            return Infill(checked_text(prompt), checked_text(suffix))
        if not body.get("system") and not _tools_of(body):
            return checked_text(prompt)
        prompt = [{"role": "user", "content": prompt}]
    if keys == ["prompt"] and all(type(item) is int for item in prompt):
        if min(prompt) < 0:
            raise PromptError(f"token id {shown(min(prompt))} is negative")
        return prompt
    return _conversation([*map(_as_message, prompt)], body)


def _as_message(message: Any) -> Any:
    """Convert a ShareGPT turn to a message, and spell a usual role as templates expect it."""
    if not isinstance(message, dict):
        return message
    if isinstance(speaker := message.get("from"), str):
        role = _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker)
        message = {"role": role, "content": message.get("value")}
    role = str(message.get("role")).strip().lower()
    return message | {"role": role} if role in _ROLES else message


def _conversation(messages: list[Any], body: dict[str, Any]) -> Prompt:
    """Return plain messages as they are, and read any others by their protocol."""
    contents = [x.get("content") for x in messages if isinstance(x, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    # A dataset's "reasoning" or "thinking" column holds text, where a request's holds an object.
    body = {k: x for k, x in body.items() if k not in REASONING_KEYS or isinstance(x, dict)}
    body |= {"messages": messages, "tools": (listed := _tools_of(body))}
    if any("input_schema" in tool for tool in listed) or any(
        isinstance(part, dict) and part.get("type") in _ANTHROPIC_BLOCKS for part in parts
    ):
        return _request(AnthropicChat, body)
    if system := body.get("system"):
        body["messages"] = [{"role": "system", "content": system}, *messages]
    body["tools"] = [{"function": tool} if "name" in tool else tool for tool in listed]
    roles = {str(x.get("role")) for x in messages if isinstance(x, dict)}
    has_fields = any(body.get(x) for x in (*ChatFields.model_fields, *OpenAIChat.UNSUPPORTED))
    if system or listed or parts or has_fields or "developer" in roles:
        if roles <= _ROLES:
            return _request(OpenAIChat, body)
        return Chat.of(body["messages"], body["tools"], body.get("chat_template_kwargs"))
    Chat.of(messages)  # which validates them
    return messages


def _tools_of(body: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the tools' definitions, which may be JSON text. Bare tool names are skipped."""
    tools = body.get("tools")
    if isinstance(tools, str) and tools.lstrip().startswith(("[", "{")):
        try:
            tools = parse_json(tools)
        except ValueError:
            raise PromptError(
                '"tools" must be a list, or a string that holds one as JSON'
            ) from None
    return [x for x in (tools if isinstance(tools, list) else [tools]) if isinstance(x, dict)]


def _request(model: type[OpenAIChat | AnthropicChat | ResponsesChat], body: dict[str, Any]) -> Chat:
    if body.get("previous_response_id"):
        raise PromptError("previous_response_id refers to a response that only a server has")
    try:  # a file's other fields, such as those for sampling, are not part of the prompt
        names = {*model.model_fields, *model.UNSUPPORTED}
        return model(**{name: x for name, x in body.items() if name in names}).chat()
    except ValidationError as error:
        raise first_problem(error.errors()) from None
