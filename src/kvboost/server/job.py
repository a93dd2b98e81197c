"""The protocol-independent form of a request, which every route converts its body to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvboost.chat.conversation import Chat
from kvboost.chat.prompts import Prompt
from kvboost.options import CONSTRAINTS
from kvboost.server.settings import (
    MAX_CHOICES,
    MAX_SCHEMA_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)
from kvboost.server.wire import APIError, Json


@dataclass(frozen=True)
class Job:
    """One HTTP request's prompts and generation options, checked against the limits."""

    prompts: Sequence[Prompt]
    # Keywords of `generate`. None selects the default, except that `max_new_tokens` is unlimited.
    generation: Json
    n: int = 1  # outputs per prompt
    last_tokens: int | None = None  # truncate the prompt to this many final tokens
    kept: Chat | None = None  # the chat up to its last `cache_control`; its KV is evicted last
    prefill_only: bool = False  # the prompt is cached, and the output is empty
    stop_tokens: Sequence[int] = ()
    # The client's own name for a keyword of `generate`, where it differs, for error messages.
    field_names: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        stop = self.generation.get("stop") or ()
        stops = [stop] if isinstance(stop, str) else stop
        if not 0 < len(self.prompts) * self.n <= MAX_CHOICES:
            raise APIError(f"prompts times n must be from 1 to {MAX_CHOICES}")
        if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
            raise APIError(
                f"give at most {MAX_STOPS} stop strings, of up to {MAX_STOP_LENGTH} characters each"
            )
        for name in CONSTRAINTS:
            _check_length(self.generation.get(name), self.field_names.get(name, name))
        for chat in (prompt for prompt in self.prompts if isinstance(prompt, Chat)):
            if len(chat.tools) > MAX_TOOLS:
                raise APIError(f"give at most {MAX_TOOLS} tools, not {len(chat.tools)}")
            is_forced = chat.tool_choice.mode == "required"
            enforced = [tool.schema for tool in chat.callable.values() if tool.strict or is_forced]
            _check_length(enforced, "the schema of the tools to enforce")


def _check_length(schema: Any, name: str) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_LENGTH:
        raise APIError(f"{name} is longer than {MAX_SCHEMA_LENGTH:,} characters")
