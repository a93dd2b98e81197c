"""Parses JSON Lines files and JSON arrays, and the prompts in them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kvboost.chat.prompts import Prompt, checked_text, plain_message
from kvboost.checks import shown
from kvboost.errors import PromptError

_SPACE = re.compile(r"[ \t\n]*")
_ONE_ARRAY = "a file that opens with [ must be one array; write a line of JSON Lines as an object"


def records(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each record of JSON Lines or a JSON array, with a location like "file, line 3"."""
    decode, line, counted = json.JSONDecoder().raw_decode, 1, 0

    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    def location(at: int) -> str:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, at), at
        return f"{name}, line {line}"

    at = skip(0)
    in_array = text.startswith("[", at)
    at = skip(at + in_array)
    while at < len(text) and not (in_array and text[at] == "]"):
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too large")
            raise PromptError(f"{location(at)}: not JSON ({reason})") from None
        yield location(at), value
        at = skip(end)
        if in_array and text.startswith(",", at):
            at = skip(at + 1)
        elif at < len(text) and (text[at] != "]" if in_array else "\n" not in text[end:at]):
            raise PromptError(f"{location(at)}: not JSON (extra data after a record)")
    if in_array and text[at:].strip() != "]":
        raise PromptError(f"{location(at)}: not JSON ({_ONE_ARRAY})")


def parse_prompts(text: str, name: str) -> list[tuple[str, Prompt]]:
    """Return (location, prompt) for each record of a prompt file.

    A record is a string, an object with "prompt" or "messages", or a line of an OpenAI batch file.
    """
    prompts = []
    for location, record in list(records(text, name)):  # JSON errors are reported first
        try:
            prompts.append((location, _prompt_of(record)))
        except PromptError as error:
            raise PromptError(f"{location}: {error}") from None
    if not prompts:
        raise PromptError(f"{name} holds no prompts")
    return prompts


def _prompt_of(record: Any) -> Prompt:
    body = record.get("body", record) if isinstance(record, dict) else {"prompt": record}
    candidates = [body[k] for k in ("messages", "prompt") if isinstance(body, dict) and body.get(k)]
    if len(candidates) != 1 or not isinstance(prompt := candidates[0], str | list):
        raise PromptError(
            'expected a string that is not empty, or an object with either "prompt" or "messages"'
        )
    is_chat = bool(body.get("messages"))
    if isinstance(prompt, str):
        if is_chat:
            raise PromptError('"messages" must be a list; give a string as "prompt"')
        return checked_text(prompt)
    if not is_chat and all(type(item) is int for item in prompt):
        if min(prompt) < 0:
            raise PromptError(f"token id {shown(min(prompt))} is negative")
        return prompt
    return [plain_message(message, index) for index, message in enumerate(prompt)]
