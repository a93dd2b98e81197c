"""Parses JSON Lines files and JSON arrays, and the prompts in them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kvboost.chat.prompts import Prompt
from kvboost.errors import OptionError, PromptError
from kvboost.text.prompt_records import is_message, prompt_of
from kvboost.text.prompt_tables import prompt_rows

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

    The file is JSON Lines, a JSON array, one conversation as an array, or CSV with a "prompt"
    column. `prompt_records` says what a record may be.
    """
    found = prompt_rows(text, name)
    if found is None:
        found = list(records(text, name))  # JSON errors are reported first
    if found and text.lstrip().startswith("[") and all(is_message(record) for _, record in found):
        found = [(found[0][0], [record for _, record in found])]
    prompts = []
    for location, record in found:
        try:
            prompts.append((location, prompt_of(record)))
        except (PromptError, OptionError) as error:
            raise PromptError(f"{location}: {error}") from None
    if not prompts:
        raise PromptError(f"{name} holds no prompts")
    return prompts
