"""The streaming parser of a reply, for every format in `chat.formats`.

`transformers`' `ResponseParser` cannot do this job: it reports a call only once it has closed, so
arguments could not be streamed. The tests use it as an oracle instead.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import regex

from kvboost.chat.calls import SPACING_SHOWS_WITHIN, new_call_id, parse_json, spacing_of
from kvboost.chat.formats import TAG, CallSyntax
from kvboost.chat.replies.arguments import read_arguments, read_json, read_members
from kvboost.chat.replies.scanner import SPACE, Reading, Scanner, pattern_of
from kvboost.chat.replies.spec import Phase, ReplySpec, Validator
from kvboost.results import DeltaKind, ReplyDelta, ToolCall

_JSON_HEAD = pattern_of('{ "name" : "NAME" ,') + rf'{SPACE}"(?:arguments|parameters)"{SPACE}:'
_JSON_HEAD += SPACE + r"(?=\{)"
_JSON_CALL = rf'{SPACE}\[?{SPACE}(?=\{{{SPACE}"(?:name|arguments|parameters|type|id)")'
_STRAY_SPECIAL_TOKEN = rf"[<\[]{TAG}[^>\]]{{0,64}}+[>\]]"


class ReplyParser:
    """Splits one reply into content, reasoning and tool calls.

    Text that is not a valid call of one of the spec's tools stays content. `validators` check the
    arguments of strict tools, by name.
    """

    def __init__(self, spec: ReplySpec, validators: Mapping[str, Validator] | None = None) -> None:
        self._spec, self._format, self._validators = spec, spec.format, validators or {}
        self._syntaxes = spec.format.all_calls if spec.tools else ()
        if spec.has_constraint:  # the grammar allows calls only in the template's own syntax
            self._syntaxes = self._syntaxes[:1]
        self._text = Scanner()
        self._deltas: list[ReplyDelta] = []
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self.calls: list[ToolCall] = []
        self._space: list[str] = []  # whitespace that is dropped if a call or a thought follows
        self._drops_newlines = False  # newlines are dropped until other text comes
        self._reading = self._read_reply()

    @property
    def content(self) -> str:
        return "".join(self._content)

    @property
    def reasoning(self) -> str | None:
        return "".join(self._reasoning) or None

    def add(self, text: str, *, is_last: bool = False) -> list[ReplyDelta]:
        """Append generated text, and return the parts of the reply that it makes certain."""
        self._text.feed(text, is_last=is_last)
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_reply(self) -> Reading[None]:
        if self._spec.phase is Phase.THINKING:
            yield from self._read_thought()
        markers = [self._format.thought_start, *self._format.separators]
        markers += [x.start + head for x in self._syntaxes for head in (x.head, *x.other_heads)]
        initials = {marker.strip()[0] for marker in markers} | {"[", "<"}
        may_be_marker = f"[{regex.escape(''.join(sorted(initials)))}]"
        while (yield from self._text.until(may_be_marker, self._add_content)):
            if not (yield from self._read_markup()):
                self._add_content(self._text.take(1))
        self._emit_content("")

    def _read_markup(self) -> Reading[bool]:
        """Read the thought, the calls or the marker at the cursor. Return whether there was one."""
        text, form = self._text, self._format
        is_first = not self._content and self._spec.phase is not Phase.CONTINUING
        # Only gpt-oss may reason after content. In other formats, such a marker is just text.
        if (is_first or form.skipped) and (yield from text.match(pattern_of(form.thought_start))):
            yield from self._read_thought()
            return True
        for syntax in self._syntaxes:
            text.pop_taken()
            if syntax.is_json:
                start = syntax.start.rstrip("[ \n")
                if (start or is_first) and (yield from text.match(pattern_of(start) + _JSON_CALL)):
                    yield from self._read_json_calls(syntax)
                    return True
            elif head := (yield from self._match_head(syntax, syntax.start)):
                yield from self._read_calls(syntax, head)
                return True
        for marker in form.separators:
            if (yield from text.match(pattern_of(marker))):
                if marker == form.answer_start and self._content:
                    self._space = ["\n\n"]  # between two messages of one reply
                return True
        return bool((yield from text.match(_STRAY_SPECIAL_TOKEN)))

    def _read_thought(self) -> Reading[None]:
        """Read reasoning up to its end marker, less the whitespace that belongs to the markers."""
        start, end = self._format.thought_start, self._format.thought_end
        closing = pattern_of(regex.split("(?<=>)(?=<)", end)[0])
        self._space.clear()
        self._drops_newlines = start[-1].isspace()

        def emit(text: str) -> None:
            if text := self._trimmed(text, holds_end=end[0].isspace()):
                self._reasoning.append(text)
                self._deltas.append(ReplyDelta(DeltaKind.REASONING, text))

        yield from self._text.until(closing, emit)
        yield from self._text.match(closing)
        self._space.clear()
        self._drops_newlines = end[-1].isspace()

    def _match_head(self, syntax: CallSyntax, before: str) -> Reading[Any]:
        """Read `before` and the head of a call of a known tool, or else read nothing."""
        for head in (syntax.head, *syntax.other_heads):
            found = yield from self._text.peek(SPACE + pattern_of(f"{before} {head}"))
            if found and found["name"] in self._spec.tools:
                self._text.take(len(found[0]))
                return found
        return None

    def _read_calls(self, syntax: CallSyntax, head: Any) -> Reading[None]:
        while head:
            call = self._open_call(syntax, head["name"], head.groupdict().get("id", ""))
            tool = self._spec.tools[head["name"]]
            # Only the template's own syntax is constrained.
            has_grammar = (tool.strict or self._spec.must_call) and syntax == self._format.calls
            is_whole = yield from read_arguments(
                self._text, syntax, tool, call.add, has_grammar=has_grammar
            )
            if not self._close_call(call, is_whole):
                return
            yield from self._skip(syntax.tail)
            self._text.pop_taken()
            head = yield from self._match_head(syntax, syntax.between)
        yield from self._skip(syntax.end)

    def _read_json_calls(self, syntax: CallSyntax) -> Reading[None]:
        """Read calls that are JSON objects, alone or in an array."""
        text = self._text
        while True:
            head = yield from text.peek(_JSON_HEAD)
            # An id that the model writes after the arguments must be known before the call starts.
            if head and head["name"] in self._spec.tools and "UID" not in syntax.tail:
                text.take(len(head[0]))
                call = self._open_call(syntax, head["name"])
                is_whole = (yield from read_json(text, call.add)) and (yield from self._read_rest())
            else:
                call, is_whole = yield from self._read_whole_json_call(syntax)
            if not self._close_call(call, is_whole):
                return
            text.pop_taken()
            if not (yield from text.match(rf"{SPACE}[,;]?{_JSON_CALL}")):
                break
        yield from self._skip("]")
        yield from self._skip(syntax.end.lstrip("]"))

    def _read_rest(self) -> Reading[bool]:
        """Read what follows the arguments in a JSON call, up to its closing brace."""
        found = yield from self._text.match(SPACE + "[,}]")
        return bool(found) and (
            found[0][-1] == "}" or (yield from read_members(self._text, lambda _: None, "}"))
        )

    def _read_whole_json_call(self, syntax: CallSyntax) -> Reading[tuple["_OpenCall", bool]]:
        """Read a call whose keys may come in any order. It cannot be streamed."""
        pieces: list[str] = []
        yield from read_json(self._text, pieces.append)
        with suppress(ValueError):
            value = parse_json(written := "".join(pieces))
            may_be_answer = self._spec.has_constraint and not syntax.start
            is_call = not may_be_answer or value.keys() == {"name", "parameters"}
            if is_call and isinstance(name := value.get("name"), str) and name in self._spec.tools:
                call = self._open_call(syntax, name, str(value.get("id", "")), holds=True)
                call.add(
                    _arguments_in(written, value.get("arguments", value.get("parameters", {})))
                )
                return call, True
        return self._open_call(syntax, "", holds=True), False

    def _skip(self, marker: str) -> Reading[None]:
        if marker:
            yield from self._text.match(SPACE + pattern_of(marker))

    def _open_call(
        self, syntax: CallSyntax, name: str, written_id: str = "", *, holds: bool = False
    ) -> "_OpenCall":
        # Only the template's own syntax is constrained, so another one may not fit the schema.
        holds |= name in self._validators and syntax != self._format.calls
        holds |= self._spec.one_call and bool(self.calls)
        return _OpenCall(name, written_id, lambda delta: self._deltas.append(delta), holds)

    def _close_call(self, call: "_OpenCall", is_whole: bool) -> bool:
        """Publish a call if it is valid, and return whether it was. If not, its text is content."""
        arguments = None
        with suppress(ValueError):
            arguments = parse_json(call.text) if is_whole else None
        fits = self._validators.get(call.name, lambda _: True)
        if not isinstance(arguments, dict) or not fits(arguments):
            kind = DeltaKind.CALL_FAILED if call.id else DeltaKind.CONTENT
            self._emit_content(self._text.pop_taken(), kind)
            self._drops_newlines = False
            return False
        self._space.clear()
        if not (self._spec.one_call and self.calls):
            call.finish()
            self.calls.append(whole := ToolCall(call.id, call.name, arguments, call.text))
            self._deltas.append(ReplyDelta(DeltaKind.CALL_END, call=whole))
        return True

    def _add_content(self, text: str) -> None:
        holds_end = bool(self._syntaxes) or not (self._content or text.strip())
        if text := self._trimmed(text, holds_end=holds_end):
            self._content.append(text)
            self._deltas.append(ReplyDelta(DeltaKind.CONTENT, text))

    def _emit_content(self, text: str, kind: DeltaKind = DeltaKind.CONTENT) -> None:
        """Emit the held whitespace and `text`. Whitespace alone is dropped once there is a call."""
        if text or (self._space and not self.calls):
            self._content.append(text := "".join(self._space) + text)
            self._deltas.append(ReplyDelta(kind, text))
        self._space.clear()

    def _trimmed(self, text: str, *, holds_end: bool) -> str:
        """Return the text that can be emitted now, holding back any whitespace at its end."""
        text = text.lstrip("\n") if self._drops_newlines else text
        self._drops_newlines &= not text
        certain = text.rstrip() if holds_end else text
        if not certain:
            self._space += [text] if text else []
            return ""
        held = "".join(self._space)
        self._space = [text[len(certain) :]] if len(certain) < len(text) else []
        return held + certain


class _OpenCall:
    """A call whose arguments are being read. It starts once their spacing decides its id.

    The final brace is published only when the whole call is valid, so that a client never gets
    complete JSON for a call that fails. With `holds`, nothing is published before then.
    """

    def __init__(
        self, name: str, written_id: str, publish: Callable[[ReplyDelta], None], holds: bool
    ) -> None:
        self.name, self.id = name, ""
        self._written_id, self._publish, self._holds = written_id, publish, holds
        self._pieces: list[str] = []
        self._published = 0  # how many of the pieces

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        if self._holds:
            return
        if self.id or spacing_of(self.text) or len(self.text) >= SPACING_SHOWS_WITHIN:
            self._publish_up_to(len(self._pieces) - (piece == "}"))

    def finish(self) -> None:
        self._publish_up_to(len(self._pieces))

    def _publish_up_to(self, end: int) -> None:
        if not self.id:
            self.id = new_call_id(self.text, self._written_id)
            self._publish(
                ReplyDelta(DeltaKind.CALL_START, call=ToolCall(self.id, self.name, {}, ""))
            )
        if text := "".join(self._pieces[self._published : end]):
            self._publish(ReplyDelta(DeltaKind.ARGUMENTS, text))
        self._published = end


def _arguments_in(call: str, arguments: Any) -> str:
    """Return the text of a JSON call's arguments, as the model spelled them."""
    if isinstance(arguments, str):  # a string that holds the JSON, as in OpenAI's API
        return arguments
    for key in regex.finditer(r'"(?:arguments|parameters)"\s*:\s*', call):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(call, key.end())
            if value == arguments:
                return call[key.end() : end]
    return json.dumps(arguments, ensure_ascii=False)
