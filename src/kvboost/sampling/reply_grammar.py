"""Builds the grammar of a chat's reply: free reasoning, then a constrained answer or calls.

The grammar is Lark text, made from the strings of `chat.formats`. In llguidance, a regular
expression never matches a special token, so those markers are written as token ids.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import astuple

from kvboost.chat.formats import CallSyntax, ParameterSyntax, fill
from kvboost.chat.replies.spec import Phase, ReplySpec
from kvboost.chat.tools import Json, Tool
from kvboost.sampling.schemas import (
    answer_or_call,
    compact_or_spaced,
    has_only_keywords,
    property_schema,
)

_TERMINALS = r"""TEXT: /(?s:.*)/
NEWLINES: /\n{1,2}/
ID: /[0-9a-zA-Z]{9}/"""


def is_constrained(reply: ReplySpec) -> bool:
    """Return whether a reply's tools need a grammar, even if its answer is free."""
    return reply.must_call or any(tool.strict for tool in reply.tools.values())


class ReplyGrammar:
    """`markers` maps the format's markers that llguidance treats as special tokens to their ids."""

    def __init__(self, reply: ReplySpec, markers: Mapping[str, int]) -> None:
        self._reply, self._format, self._markers = reply, reply.format, markers
        self._syntax = reply.format.calls
        self._rules: list[str] = []
        self._subgrammars: list[Json] = []

    def build(self, answer: Json | None) -> list[Json]:
        """Return the llguidance grammars. `answer` is the grammar of the content, if any."""
        reply, form = self._reply, self._format
        opening = "" if reply.phase is Phase.CONTINUING else self._literal(form.answer_start)
        if reply.must_call:
            body = self._calls(self._syntax.start, only_one=True)
        elif answer is None:
            body = self._text_and_calls(opening)
        elif (
            reply.tools
            and self._syntax.is_json
            and not self._syntax.start
            and "json_schema" in answer
        ):
            # Both begin with a brace, and only a single JSON grammar can keep both open.
            body = self._json(answer_or_call(answer["json_schema"], reply.tools.values()))
        else:
            body = f"{opening} {self._embed(answer)}"
            body += f" | {self._calls(self._syntax.start)}" if reply.tools else ""
        thought = self._thought(is_text_next=answer is None and not reply.must_call)
        start = f"start: {thought} ({body})"
        return [{"lark_grammar": "\n".join([start, *self._rules, _TERMINALS])}, *self._subgrammars]

    def _thought(self, *, is_text_next: bool) -> str:
        start, end = self._format.thought_start, self._format.thought_end
        if self._reply.phase not in (Phase.THINKING, Phase.MAY_THINK):
            return ""
        mentioned = [marker for marker in self._markers if marker not in start + end]
        thought = self._text_until(end.strip(), mentioned) + " NEWLINES?" * end[-1].isspace()
        if self._reply.phase is Phase.THINKING:
            return thought
        # A newline here commits the model to a thought, unless free text may follow instead.
        space = "NEWLINES? " * (is_text_next or start[0].isspace())
        return f"({space}{self._trigger(start.strip())} {thought})?"

    def _text_and_calls(self, opening: str) -> str:
        """Return the rule for free text in which a call, once it has begun, is bound."""
        syntax, form = self._syntax, self._format
        if trigger := syntax.start.rstrip():
            calls = self._calls(syntax.start.removeprefix(trigger))
            return f"({self._text_until(trigger)} {calls})* TEXT"
        if syntax.is_json:  # a call is the whole reply
            trigger = syntax.head.split("NAME")[0]
            return f"{self._trigger(trigger)} {self._call(skip=trigger)} | TEXT"
        preamble = f"{self._literal(form.preamble_start)} {self._text_until(form.thought_end)}"
        return f"({preamble})? ({opening} TEXT | {self._calls('')})"

    def _calls(self, start: str, *, only_one: bool = False) -> str:
        syntax, call = self._syntax, self._call()
        repeats = not only_one and not self._reply.one_call
        # Where each call stands in markers of its own, the rule for free text repeats them.
        repeats &= start == syntax.start or not syntax.between.endswith(syntax.start)
        more = f"({self._literal(syntax.between)} {call})*" if repeats else ""
        return f"{self._literal(start)} {call} {more} {self._literal(syntax.end)}"

    def _call(self, skip: str = "") -> str:
        """Return the rule for one call of any tool, without the text `skip` at its start."""
        syntax, calls = self._syntax, []
        heads = [syntax.head, *(() if self._reply.must_call else syntax.other_heads)]
        for tool in self._reply.tools.values():
            named = (self._with_id(head.removeprefix(skip), tool.name) for head in heads)
            calls.append(f"({' | '.join(named)}) {self._arguments_and_tail(tool, syntax)}")
        return self._rule(" | ".join(calls))

    def _arguments_and_tail(self, tool: Tool, syntax: CallSyntax) -> str:
        tail, parameters = self._with_id(syntax.tail, tool.name), syntax.parameters
        if not tool.strict and not self._reply.must_call:
            if not parameters:
                return f"{self._json({'type': 'object'})} {tail}"
            inner = [x for x in self._markers if any(x in text for text in astuple(parameters))]
            return self._text_until(syntax.tail, inner)
        # The parser also takes JSON here, which can follow schemas that bare values cannot.
        arguments = parameters and self._parameters(tool, parameters)
        return f"{arguments or self._json(tool.schema)} {tail}"

    def _parameters(self, tool: Tool, syntax: ParameterSyntax) -> str | None:
        """Return the rule for a tool's parameters, or None if this syntax cannot enforce them."""
        schema = tool.schema
        properties, required = schema.get("properties", {}), schema.get("required", [])
        is_plain = has_only_keywords(schema, "properties", "required", "additionalProperties")
        if not (is_plain and isinstance(properties, dict) and isinstance(required, list)):
            return None
        if not all(isinstance(key, str) and key in properties for key in required):
            return None
        # Gemma's template sorts the keys. The rules are built from the last parameter backwards.
        keys = sorted(properties, key=str.lower) if syntax.quote else list(properties)
        first = rest = '""'
        for key in reversed(keys):
            rule = re.fullmatch(r"[\w.-]{1,256}", key) and self._value(tool, key, syntax)
            if not rule:
                return None
            is_optional = key not in required
            first = self._rule(f"{rule} {rest}" + f" | {first}" * is_optional)
            rest = self._rule(f"({self._literal(syntax.between)} {rule}){'?' * is_optional} {rest}")
        return f'"{{" {first} "}}"' if syntax.quote else first

    def _value(self, tool: Tool, key: str, syntax: ParameterSyntax) -> str | None:
        schema, types = tool.schema["properties"][key], tool.types_of(key)
        written = syntax.string if "string" in types else syntax.other
        before, after = (fill(part, KEY=key) for part in written.split("VALUE"))
        if types and "string" not in types:
            value = f"{self._json(property_schema(tool.schema, key))} {self._literal(after)}"
        elif not types or not types <= {"string", "null"}:
            return None
        elif has_only_keywords(schema):
            value = self._text_until(after.rstrip()) + self._literal(after[len(after.rstrip()) :])
        elif has_only_keywords(schema, "enum") and _is_list_of_strings(schema["enum"]):
            value = f"({' | '.join(self._literal(choice + after) for choice in schema['enum'])})"
        else:
            return None
        return self._rule(f"{self._literal(before)} {value}")

    def _text_until(self, end: str, allowed: list[str] | None = None) -> str:
        """Return the rule for any text up to and including `end`. It may hold `allowed` markers."""
        before, *rest = self._split(end)
        mentions = f"(TEXT ({' | '.join(map(self._literal, allowed))}))* " if allowed else ""
        text = f"TEXT {_quoted(before)}" if before else "TEXT"
        if not rest:
            return mentions + self._rule(text, "[lazy]")
        self._rules.append(f"{(terminal := f'TEXT_{len(self._rules)}')}: {text}")
        return f"{mentions}{terminal} {self._literal(''.join(rest))}"

    def _trigger(self, text: str) -> str:
        """Return the rule for a literal that wins over free text that begins in the same way."""
        is_plain = len(self._split(text)) == 1
        return self._rule(_quoted(text), "[lazy]") if is_plain else self._literal(text)

    def _with_id(self, text: str, name: str) -> str:
        return " ID ".join(self._literal(fill(part, NAME=name)) for part in text.split("UID"))

    def _literal(self, text: str) -> str:
        return "".join(
            f" <[{self._markers[piece]}]>" if number % 2 else f" {_quoted(piece)}"
            for number, piece in enumerate(self._split(text))
            if piece
        )

    def _split(self, text: str) -> list[str]:
        """Split text into plain pieces, with a special marker between each two."""
        return re.split(f"({'|'.join(map(re.escape, self._markers)) or '(?!)'})", text)

    def _json(self, schema: Json) -> str:
        return self._embed({"json_schema": compact_or_spaced(schema)})

    def _embed(self, grammar: Json) -> str:
        self._subgrammars.append(grammar | {"name": f"part{len(self._subgrammars)}"})
        return f"@{self._subgrammars[-1]['name']}"

    def _rule(self, body: str, attribute: str = "") -> str:
        self._rules.append(f"{(name := f'rule_{len(self._rules)}')}{attribute}: {body}")
        return name


def _is_list_of_strings(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is str for item in value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
