"""Tool call ids, and the spelling of arguments, which must survive a round trip through a client.

The next turn is an exact prefix hit only if a call is rendered as the model wrote it. Many clients
parse the arguments and serialize them again, so a call's id records how the JSON was spaced. That
needs no state, and so it holds across restarts and replicas.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any
from uuid import uuid4

from kvboost.checks import nests_too_deeply
from kvboost.results import ToolCall

SPACING_SHOWS_WITHIN = 200  # characters of the arguments
_SPACINGS: dict[str, dict[str, Any]] = {
    "s": {},
    "c": {"separators": (",", ":")},
    "2": {"indent": 2},
    "4": {"indent": 4},
}
_FIRST_KEY = re.compile(r'\{(\s*)"(?:[^"\\]|\\.)*"\s*:(.)', re.DOTALL)
_OUR_ID = re.compile(rf"_kv([{''.join(_SPACINGS)}])[0-9a-zA-Z]{{20}}\Z")


def spacing_of(arguments: str) -> str | None:
    """Return the code of the spacing that a JSON object starts with, or None if it shows none."""
    if found := _FIRST_KEY.match(arguments[:SPACING_SHOWS_WITHIN]):
        return {"\n  ": "2", "\n    ": "4"}.get(found[1], "s" if found[2] == " " else "c")
    return None


def new_call_id(arguments: str, written_id: str = "") -> str:
    """Return an id for a call. It ends with the id that the model wrote, as Mistral's do."""
    ending = written_id if re.fullmatch("[0-9a-zA-Z]{9}", written_id) else ""
    return f"call_kv{spacing_of(arguments) or 's'}{(uuid4().hex + ending)[-20:]}"


def is_ours(call: ToolCall) -> bool:
    """Return whether a call's id came from `new_call_id`."""
    return bool(_OUR_ID.search(call.id))


def earlier_call(call_id: str, name: str, arguments: Any) -> ToolCall:
    """Build a call from a chat's history. Arguments that are not a JSON object are kept too."""
    text = arguments if isinstance(arguments, str) else None
    if text is not None:
        with suppress(ValueError):
            arguments = parse_json(text.strip() or "{}")
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"arguments": arguments}
    ours = _OUR_ID.search(call_id)
    if ours and text and (spacing_of(text) or "s") == ours[1]:
        return ToolCall(call_id, name, arguments, text)
    spacing = _SPACINGS[ours[1] if ours else "s"]
    return ToolCall(call_id, name, arguments, json.dumps(arguments, ensure_ascii=False, **spacing))


def parse_json(text: str) -> Any:
    """Parse strict JSON of bounded depth, or raise `ValueError`."""
    if nests_too_deeply(text.encode(errors="replace")):
        raise ValueError("the JSON nests too deeply")
    return json.loads(text, parse_constant=_finite, parse_float=_finite)


def _finite(literal: str) -> float:
    if math.isfinite(number := float(literal)):
        return number
    raise ValueError("JSON has no such number")
