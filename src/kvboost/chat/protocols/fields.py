"""The one rule for request fields, and the content parts that all protocols share.

A hint is accepted, and logged once if it is ignored; so is any unknown field. A field that the
caller's correctness depends on is honoured, or else listed in `UNSUPPORTED` and refused by name.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kvboost.chat.conversation import Chat, ToolChoice, without_billing_header
from kvboost.chat.hints import log_ignored
from kvboost.chat.tools import Json, Tool
from kvboost.checks import shown
from kvboost.errors import PromptError, UnsupportedError

TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"
# Parts that hold only text, in some structure, as the results of another provider's hosted tools.
STRUCTURED_TEXT_TYPES = "search_result", "tool_reference", "_tool_use", "_tool_result"
_MEDIA = {"image_url", "input_audio", "video_url"}


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported by this server")


def first_problem(errors: Sequence[Any]) -> PromptError:
    """Return a refusal, or else the deepest validation error, which is a union's most specific."""
    for problem in errors:
        if isinstance(refusal := problem.get("ctx", {}).get("error"), UnsupportedError):
            return refusal
    deepest = max(errors, key=lambda problem: len(problem["loc"]))
    steps = [str(step)[:40] for step in deepest["loc"] if "[" not in str(step)]
    return PromptError(f"{'.'.join(steps) or 'the body'}: {deepest['msg']}")


class Body(BaseModel):
    """Base of all request models. Null fields count as absent."""

    # Fields that are refused, each with its harmless values. A subclass adds to its bases'.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _apply_rule(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        known, refused = _fields_of(cls)
        for name in data.keys() - known:
            if name in refused and data[name] not in ([], *refused[name]):
                raise unsupported(name)
            if name not in refused and cls.model_config.get("extra") != "allow":
                log_ignored(f"the request field {shown(name)}")
        return data


@cache
def _fields_of(model: type[Body]) -> tuple[set[str], dict[str, tuple[Any, ...]]]:
    """Return the fields that a model reads, and those that it refuses."""
    known = {field.alias or name for name, field in model.model_fields.items()}
    tables = (vars(base).get("UNSUPPORTED", {}) for base in model.__mro__)
    return known, {name: harmless for table in tables for name, harmless in table.items()}


class Part(Body):
    """One part of a message's content. Only text is supported."""

    model_config = ConfigDict(extra="allow")

    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: Any = ""

    def as_text(self) -> str:
        if self.type in TEXT_TYPES:
            return self.text + self.refusal
        if self.type.endswith(STRUCTURED_TEXT_TYPES):
            return json.dumps(self.model_dump(exclude_unset=True), ensure_ascii=False)
        raise unsupported(f"content of type {shown(self.type)}")


def _as_parts(content: Any) -> Any:
    """Accept what clients send in place of a list of parts: one part, strings, nulls or data."""
    if isinstance(content, str):
        return content
    items = content if isinstance(content, list) else [content]
    for item in items:
        if isinstance(item, dict) and "type" not in item and (media := item.keys() & _MEDIA):
            raise unsupported(f"content of type {shown(min(media))}")
    return [
        item
        if isinstance(item, BaseModel)
        or (isinstance(item, dict) and item.keys() & {"type", "text"})
        else {"text": item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)}
        for item in items
        if item not in (None, {})
    ]


Text = Annotated[str, Field(coerce_numbers_to_str=True)]  # for ids and hints
AsParts = BeforeValidator(_as_parts)
Content = Annotated[str | list[Part], AsParts]


def text_of(content: str | Sequence[Part]) -> str:
    """Join a message's parts with newlines."""
    return content if isinstance(content, str) else "\n".join(part.as_text() for part in content)


def message(role: str, content: str | Sequence[Part]) -> Json:
    """Return a chat template message. The "developer" role becomes "system"."""
    if role in ("system", "developer"):
        return {"role": "system", "content": without_billing_header(text_of(content))}
    return {"role": role, "content": text_of(content)}


def append_text(message: Json, key: str, text: str) -> None:
    """Add a line to a message's "content" or "reasoning_content". `build_chat` joins the lines."""
    if text:
        message[key] = message.get(key) or []
        message[key].append(text)


def joined(message: Json) -> Json:
    lines = (key for key in ("content", "reasoning_content") if isinstance(message.get(key), list))
    return message | {key: "\n".join(message[key]) for key in lines}


class Thinking(Body):
    """The `thinking` or `reasoning` object of any protocol."""

    type: str | None = None
    enabled: bool | None = None
    effort: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_value(cls, data: Any) -> Any:
        if isinstance(data, dict | BaseModel):
            return data
        return {"enabled": data} if isinstance(data, bool) else {"effort": str(data)}

    @property
    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class ChatFields(Body):
    """The fields that reach the chat template in every protocol."""

    UNSUPPORTED: ClassVar = {"chat_template": (), "documents": ()}

    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    thinking: Thinking = Thinking()
    reasoning: Thinking = Thinking()
    reasoning_effort: Text | None = None

    def build_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Tool],
        choice: ToolChoice,
        *,
        continues: bool = False,
        effort: str | None = None,
    ) -> Chat:
        continues |= self.continue_final_message
        if not self.add_generation_prompt and not continues:
            raise unsupported("add_generation_prompt: false without continue_final_message")
        return Chat.of(
            map(joined, messages),
            list(tools),
            self.chat_template_kwargs,
            continues,
            tool_choice=choice,
            thinking=self.reasoning.is_on if self.thinking.is_on is None else self.thinking.is_on,
            effort=effort or self.reasoning_effort or self.reasoning.effort,
        )


def leave_out_hosted_tool(kind: str) -> None:
    if kind == "function":
        raise PromptError('a tool of type "function" belongs to the OpenAI API, not to this route')
    log_ignored(f"the hosted tool {shown(kind)}, which this server cannot run")
