"""Reads a call's arguments in any family's syntax, and emits them as JSON text as they arrive.

Each reader returns False if the arguments break off. What it has emitted by then is still the start
of valid JSON, since clients parse the arguments while they are streamed.
"""

import ast
import json
from contextlib import suppress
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


def read_arguments(text: Scanner, syntax: CallSyntax, tool: Tool, emit: Emit) -> Reading[bool]:
    parameters = syntax.parameters
    quote = parameters.quote if parameters else ""
    if (yield from text.match(SPACE + r"(?=\{)")):
        return (yield from read_json(text, emit, quote))
    if parameters and not quote:
        return (yield from _read_tags(text, parameters, syntax.tail, tool, emit))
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
        return (yield from _read_string(text, regex.escape(quote), emit))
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


def _read_string(text: Scanner, end: str, emit: Emit) -> Reading[bool]:
    """Read an unescaped string and the pattern that ends it."""
    emit('"')
    if not (yield from text.until(end, lambda piece: emit(_escaped(piece)))):
        return False
    yield from text.match(end)
    emit('"')
    return True


def _read_tags(
    text: Scanner, syntax: ParameterSyntax, tail: str, tool: Tool, emit: Emit
) -> Reading[bool]:
    """Read parameters that each stand between tags."""
    string_start, closing = syntax.string.split("VALUE")
    other_start = syntax.other.split("VALUE")[0]
    # A value may contain its own closing tag, so that tag counts only if the call goes on after it.
    follows = f"{pattern_of(string_start.split('KEY')[0])}|{pattern_of(tail)}"
    end = r"\n?" * closing.startswith("\n") + f"{pattern_of(closing)}(?={SPACE}(?:{follows}))"
    emit("{")
    separator = ""
    while not (yield from text.peek(SPACE + pattern_of(tail))):
        as_string = yield from text.match(SPACE + pattern_of(string_start))
        if not (found := as_string or (yield from text.match(SPACE + pattern_of(other_start)))):
            return False
        if string_start.endswith("\n") and not (yield from text.peek(end)):
            yield from text.match(r"\n")
        emit(f"{separator}{_dumps(found['key'])}: ")
        separator, types = ", ", tool.types_of(found["key"])
        if as_string and (types == {"string"} or string_start != other_start):
            yield from _read_string(text, end, emit)
        else:
            pieces: list[str] = []
            if (yield from text.until(end, pieces.append)):
                yield from text.match(end)
                emit(_dumps(_value("".join(pieces), types)))
    emit("}")
    return True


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
