"""What every protocol's request becomes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvboost.chat.prompts import Prompt
from kvboost.server.settings import (
    LONGEST_SCHEMA,
    LONGEST_STOP,
    MOST_CHOICES,
    MOST_STOPS,
    MOST_TOOLS,
)
from kvboost.server.wire import Json, Refusal


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    strict: bool  # only a call that fits the parameters is one

    def described(self) -> Json:
        """As chat templates take it."""
        own = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": own}


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Prompt]
    generation: Json  # keywords of `generate`; None is the default, but any length for the reply
    n: int = 1  # replies to each prompt
    tools: Sequence[Tool] = ()
    choice: str = "auto"  # or "none", or "required"
    chosen: str | None = None  # the one tool that is required
    one_call: bool = False
    continues: bool = False  # the last message is the beginning of the reply
    last_tokens: int | None = None  # of the prompt, which are all that is read
    kept: Sequence[Json] = ()  # the chat's first messages, to be evicted last
    mute: bool = False  # it only reads the prompt, and the reply is empty

    def __post_init__(self) -> None:
        stop = self.generation.get("stop") or ()
        stops = [stop] if isinstance(stop, str) else stop
        if not 0 < len(self.prompts) * self.n <= MOST_CHOICES:
            raise Refusal(f"prompts times n must be from 1 to {MOST_CHOICES}")
        if len(stops) > MOST_STOPS or any(len(each) > LONGEST_STOP for each in stops):
            raise Refusal(f"at most {MOST_STOPS} stop strings of {LONGEST_STOP} characters")
        if len(self.tools) > MOST_TOOLS:
            raise Refusal(f"at most {MOST_TOOLS} tools")
        for tool in self.tools:
            if tool.strict:
                _check_length(tool.parameters, "a tool's schema")
        if self.choice == "required" and not self.callable:
            raise Refusal("tool_choice asks for a tool that is not among the tools")

    @property
    def callable(self) -> list[Tool]:
        tools = () if self.choice == "none" else self.tools
        return [tool for tool in tools if self.chosen in (None, tool.name)]

    def schema(self) -> Json | None:
        """What the reply must fit: the answer's own schema, or a call."""
        own = None if self.choice == "required" else self.generation.get("json_schema")
        if own is None and self.choice != "required":
            return None
        parts = {f"tool{n}": _call_schema(tool, f"tool{n}") for n, tool in enumerate(self.callable)}
        if parts and own is not None:
            parts["answer"] = _moved(own, "#/$defs/answer")
        either = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in parts], "$defs": parts}
        schema = either if parts else own
        _check_length(schema, "the schema")
        return schema


def _check_length(schema: Any, name: str) -> None:
    if len(json.dumps(schema)) > LONGEST_SCHEMA:
        raise Refusal(f"{name} is longer than {LONGEST_SCHEMA:,} characters")


def _call_schema(tool: Tool, name: str) -> Json:
    arguments = _moved({"type": "object"} | tool.parameters, f"#/$defs/{name}/properties/arguments")
    return {
        "type": "object",
        "properties": {"name": {"const": tool.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _moved(schema: Any, place: str) -> Any:
    """With its references to itself still right, once it stands at `place` in another."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {name: _moved(value, place) for name, value in schema.items()}
    if isinstance(schema.get("$id"), str):  # references would start from there
        del moved["$id"]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = place + reference[1:]
    return moved
