"""Reads a call's arguments in any family's syntax, and emits them as JSON text as they arrive.

Each reader returns False if the arguments break off. What it has emitted by then is still the start
of valid JSON, since clients parse the arguments while they are streamed.
"""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import regex

from kvboost.chat.calls import parse_json
from kvboost.chat.formats import CallSyntax, ParameterSyntax
from kvboost.chat.replies.scanner import SPACE, Emit, Reading, Scanner, pattern_of
from kvboost.chat.tools import Tool
from kvboost.checks import MAX_JSON_DEPTH

MAX_PYTHON_LITERAL = 10_000  # characters; `ast` is not safe on huge input
_NUMBER = r"-?(?:0|[1-9][0-9]{0,400}+)(?:\.[0-9]{1,400}+)?(?:[eE][-+]?[0-9]{1,9}+)?"
_LITERAL = rf"true|false|null|{_NUMBER}(?=[\s,\]}}])"
_BARE_WORD = r'[^][{}:,"<]{1,256}+(?=[]}:,])'


def read_arguments(
    text: Scanner, syntax: CallSyntax, tool: Tool, emit: Emit, *, has_grammar: bool
) -> Reading[bool]:
    """Read a call's arguments. `has_grammar` says that a grammar has kept them well formed."""
    parameters = syntax.parameters
    quote = parameters.quote if parameters else ""
    if (yield from text.match(SPACE + r"(?=\{)")):
        return (yield from read_json(text, emit, quote))
    if parameters and not quote:
        return (yield from _TagReader(text, syntax, parameters, tool, has_grammar).read(emit))
    return False


def read_json(text: Scanner, emit: Emit, quote: str = "", depth: int = 0) -> Reading[bool]:
    """Read one JSON value. With a `quote`, keys and strings may also be bare or in those quotes."""
    yield from _read_space(text, emit, quote)
    if not (opening := (yield from text.match(r"[{\[]"))):
        return (yield from _read_scalar(text, emit, quote, is_key=False))
    emit(opening[0])
    closing = "}" if opening[0] == "{" else "]"
    if (yield from _read_mark(text, closing, emit, quote)):
        return True
    return depth < MAX_JSON_DEPTH and (yield from read_members(text, emit, closing, quote, depth))


def read_members(
    text: Scanner, emit: Emit, closing: str, quote: str = "", depth: int = 0
) -> Reading[bool]:
    """Read the remaining members of an object or an array, and its `closing` bracket."""
    while True:
        if closing == "}":
            yield from _read_space(text, emit, quote)
            has_key = yield from _read_scalar(text, emit, quote, is_key=True)
            if not has_key or not (yield from _read_mark(text, ":", emit, quote)):
                return False
        if not (yield from read_json(text, emit, quote, depth + 1)):
            return False
        if not (yield from _read_mark(text, ",", emit, quote)):
            return (yield from _read_mark(text, closing, emit, quote))


def _read_mark(text: Scanner, mark: str, emit: Emit, quote: str) -> Reading[bool]:
    yield from _read_space(text, emit, quote)
    if found := (yield from text.match(regex.escape(mark))):
        emit(mark + " " if quote and mark in ":," else mark)
    return bool(found)


def _read_scalar(text: Scanner, emit: Emit, quote: str, *, is_key: bool) -> Reading[bool]:
    if (yield from text.match('"')):
        return (yield from _read_json_string(text, emit))
    if not quote:
        if found := (None if is_key else (yield from text.match(_LITERAL))):
            emit(found[0])
    elif (yield from text.match(regex.escape(quote))):
        return (yield from _read_string(partial(_read_past, text, regex.escape(quote)), emit))
    elif found := (yield from text.match(_BARE_WORD)):
        word = found[0].strip()
        emit(_dumps(word if is_key else _value(word, set())))
    return bool(found)


def _read_json_string(text: Scanner, emit: Emit) -> Reading[bool]:
    """Read the rest of a string, escaping the raw newlines that small models write in one."""
    emit('"')
    while (yield from text.until(r'["\\\x00-\x1f]', emit)):
        if not (found := (yield from text.match(r'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|[^\\]'))):
            break
        emit(_escaped(found[0]) if found[0] < " " else found[0])
        if found[0] == '"':
            return True
    return False


def _read_space(text: Scanner, emit: Emit, quote: str) -> Reading[bool]:
    """Read whitespace, which is emitted only if the model is writing real JSON."""
    return text.until(r"\S", (lambda _: None) if quote else emit)


def _read_past(text: Scanner, end: str, emit: Emit) -> Reading[bool]:
    """Emit the text before a pattern, and skip the pattern."""
    return (yield from text.until(end, emit)) and bool((yield from text.match(end)))


def _read_string(read: Callable[[Emit], Reading[bool]], emit: Emit) -> Reading[bool]:
    """Emit as a JSON string the unescaped text that `read` gives."""
    emit('"')
    if is_whole := (yield from read(lambda piece: emit(_escaped(piece)))):
        emit('"')
    return is_whole


class _TagReader:
    """Reads parameters that each stand between tags.

    Values are not escaped, so they may contain tags. A closing tag therefore counts only if the
    call goes on after it. Models also leave that tag out. A value then ends where the calls end, or
    at the opening tag of a parameter that the tool has and the call has not yet given. If that
    parameter comes again, the tag was part of the value, and the call fails.
    """

    def __init__(
        self,
        text: Scanner,
        call: CallSyntax,
        syntax: ParameterSyntax,
        tool: Tool,
        has_grammar: bool,
    ) -> None:
        self._text, self._tool, self._has_grammar = text, tool, has_grammar
        self._given: set[str] = set()
        self._after_unclosed: set[str] = set()  # parameters whose opening tag ended a value
        opening, closing = syntax.string.split("VALUE")
        self._opens_with_newline = opening.endswith("\n")
        self._string_start = pattern_of(opening)
        self._other_start = pattern_of(syntax.other.split("VALUE")[0])
        self._tail = pattern_of(call.tail)

        follows = f"{SPACE}(?:{pattern_of(opening.split('KEY')[0])}|{self._tail})"
        self._closed = r"\n?" * closing.startswith("\n") + f"{pattern_of(closing)}(?={follows})"
        starts = dict.fromkeys([self._string_start, self._other_start])
        ends = [self._tail + SPACE + pattern_of(call.end)] if call.end else []
        self._unclosed = r"\n" * closing.endswith("\n") + f"(?:{'|'.join([*starts, *ends])})"
        self._next_call = pattern_of(f"{call.start} {call.head}")

    def read(self, emit: Emit) -> Reading[bool]:
        text = self._text
        emit("{")
        while not (yield from text.peek(SPACE + self._tail)):
            as_string = yield from text.match(SPACE + self._string_start)
            if not (found := as_string or (yield from text.match(SPACE + self._other_start))):
                return False
            separator, key = ", " if self._given else "", found["key"]
            if key in self._given and key in self._after_unclosed:
                return False
            self._given.add(key)
            if self._opens_with_newline and not (yield from self._is_at_end_of_value()):
                yield from text.match(r"\n")
            emit(f"{separator}{_dumps(key)}: ")
            types = self._tool.types_of(key)
            if as_string and (types == {"string"} or self._string_start != self._other_start):
                yield from _read_string(self._read_value, emit)
            else:
                pieces: list[str] = []
                if (yield from self._read_value(pieces.append)):
                    emit(_dumps(_value("".join(pieces), types)))
        emit("}")
        return True

    def _read_value(self, emit: Emit) -> Reading[bool]:
        """Emit a value's text, and skip its closing tag if it has one."""
        text = self._text
        while (yield from text.until(f"{self._closed}|{self._unclosed}", emit)):
            if (yield from self._is_at_end_of_value()):
                yield from text.match(self._closed)
                return True
            emit(text.take(1))
        return False

    def _is_at_end_of_value(self) -> Reading[bool]:
        if (yield from self._text.peek(self._closed)):
            return True
        if self._has_grammar or not (found := (yield from self._text.peek(self._unclosed))):
            return False
        if (key := found["key"]) is None:  # the calls end here, unless other text follows
            after = self._unclosed + SPACE
            is_last = not (yield from self._text.peek(after + r"\S"))
            return is_last or bool((yield from self._text.peek(after + self._next_call)))
        if is_next := self._tool.has_parameter(key) and key not in self._given:
            self._after_unclosed.add(key)
        return is_next


def _value(text: str, types: set[str]) -> Any:
    """Convert a parameter's text to one of the schema's types, or else keep it as a string."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        try:
            value = parse_json(text)
        except ValueError:  # some templates show earlier calls with Python's `True` and `None`
            if len(text) > MAX_PYTHON_LITERAL or not regex.match(
                r"\s*([\[{]|True|False|None)", text
            ):
                raise
            value = parse_json(json.dumps(ast.literal_eval(text.strip())))
        names = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
        kind = names.get(type(value), "null")
        fits = kind in types or (kind == "integer" and "number" in types)
        if not isinstance(value, str) and (fits or "string" not in types):
            return value
    return text


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _dumps(text)[1:-1]
