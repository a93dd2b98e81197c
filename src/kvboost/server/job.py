"""The protocol-independent form of a request, which every route converts its body to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvboost.chat.prompts import Prompt
from kvboost.server.settings import (
    MAX_CHOICES,
    MAX_SCHEMA_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)
from kvboost.server.wire import APIError, Json


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str
    parameters: Json
    strict: bool  # a call counts only if its arguments match `parameters`

    def to_template(self) -> Json:
        """Return the tool in the format that chat templates expect."""
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Job:
    """One HTTP request's prompts, generation options and tools, checked against the limits."""

    prompts: Sequence[Prompt]
    # Keywords of `generate`. None selects the default, except that `max_new_tokens` is unlimited.
    generation: Json
    n: int = 1  # outputs per prompt
    tools: Sequence[Tool] = ()
    choice: str = "auto"  # the tool choice: "auto", "none" or "required"
    chosen: str | None = None  # the name of the tool that must be called, if any
    one_call: bool = False  # parallel tool calls are disabled
    continues: bool = False  # the model continues the final message instead of answering it
    last_tokens: int | None = None  # truncate the prompt to this many final tokens
    kept: Sequence[Json] = ()  # the leading messages whose KV is evicted last
    prefill_only: bool = False  # prefill only; the output is empty

    def __post_init__(self) -> None:
        stop = self.generation.get("stop") or ()
        stops = [stop] if isinstance(stop, str) else stop
        if not 0 < len(self.prompts) * self.n <= MAX_CHOICES:
            raise APIError(f"prompts times n must be from 1 to {MAX_CHOICES}")
        if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
            raise APIError(
                f"give at most {MAX_STOPS} stop strings, of up to {MAX_STOP_LENGTH} characters each"
            )
        if len(self.tools) > MAX_TOOLS:
            raise APIError(f"give at most {MAX_TOOLS} tools, not {len(self.tools)}")
        for tool in self.tools:
            if tool.strict:
                _check_length(tool.parameters, "a tool's schema")
        if self.choice == "required" and not self.callable:
            raise APIError("tool_choice asks for a tool that is not among the tools")

    @property
    def callable(self) -> list[Tool]:
        """The tools that the tool choice allows the model to call."""
        tools = () if self.choice == "none" else self.tools
        return [tool for tool in tools if self.chosen in (None, tool.name)]

    def schema(self) -> Json | None:
        """Return the JSON schema that constrains the output, or None if it is unconstrained.

        The schema accepts the requested response format or a call of a callable tool.
        """
        response_schema = None if self.choice == "required" else self.generation.get("json_schema")
        if response_schema is None and self.choice != "required":
            return None
        parts = {f"tool{n}": _call_schema(tool, f"tool{n}") for n, tool in enumerate(self.callable)}
        if parts and response_schema is not None:
            parts["answer"] = _rebase_refs(response_schema, "#/$defs/answer")
        either = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in parts], "$defs": parts}
        schema = either if parts else response_schema
        _check_length(schema, "the schema")
        return schema


def _check_length(schema: Any, name: str) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_LENGTH:
        raise APIError(f"{name} is longer than {MAX_SCHEMA_LENGTH:,} characters")


def _call_schema(tool: Tool, name: str) -> Json:
    """Return the schema of a call of `tool`, to be placed at `#/$defs/<name>`."""
    arguments = _rebase_refs(
        {"type": "object"} | tool.parameters, f"#/$defs/{name}/properties/arguments"
    )
    return {
        "type": "object",
        "properties": {"name": {"const": tool.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _rebase_refs(schema: Any, pointer: str) -> Any:
    """Rewrite a schema's local `$ref`s so that they hold once it is embedded at `pointer`."""
    if isinstance(schema, list):
        return [_rebase_refs(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = {name: _rebase_refs(value, pointer) for name, value in schema.items()}
    if isinstance(schema.get("$id"), str):  # an `$id` would change the base of the references
        del rebased["$id"]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        rebased["$ref"] = pointer + reference[1:]
    return rebased
