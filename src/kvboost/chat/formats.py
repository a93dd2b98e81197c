"""How each model family writes its reasoning and its tool calls. A family is one row of `FORMATS`.

The same strings drive the parser, the grammar of a constrained call, and the writing of earlier
calls that a chat template would drop. NAME, UID (a call's id), KEY and VALUE are placeholders.
Whitespace is written as given, and is optional when parsing.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from typing import Any

from kvboost.results import ToolCall

TAG = "\ud800"  # a lone surrogate, which decoded text never contains


@dataclass(frozen=True)
class ParameterSyntax:
    """How arguments are written one by one, in a family that does not write them as JSON."""

    string: str  # a parameter whose value is a string, which is not escaped
    other: str  # any other parameter; if it equals `string`, only the schema tells them apart
    between: str = ""
    quote: str = ""  # if set, the arguments are one object in braces, with these string quotes


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written as `start`, then `head`, arguments and `tail` for each, then `end`."""

    start: str
    head: str
    tail: str = ""
    between: str = ""  # two calls
    end: str = ""
    parameters: ParameterSyntax | None = None  # None means a JSON object
    other_heads: tuple[str, ...] = ()

    @property
    def is_json(self) -> bool:
        """Whether a whole call, with its name, is a JSON object."""
        return self.head.startswith("{")

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            fill(self.head, NAME=call.name, UID=call.id[-9:])
            + self._write_arguments(call)
            + fill(self.tail, UID=call.id[-9:])
            for call in calls
        )
        return self.start + self.between.join(written) + self.end

    def _write_arguments(self, call: ToolCall) -> str:
        if (syntax := self.parameters) is None:
            return call.arguments_json
        written = syntax.between.join(
            fill(syntax.string, KEY=key, VALUE=value)
            if isinstance(value, str)
            else fill(syntax.other, KEY=key, VALUE=json.dumps(value, ensure_ascii=False))
            for key, value in call.arguments.items()
        )
        return f"{{{written}}}" if syntax.quote else written


@dataclass(frozen=True)
class ReplyFormat:
    name: str
    signature: str  # a regular expression that finds this format in a chat template's source
    calls: CallSyntax  # as the chat template writes them
    other_calls: tuple[CallSyntax, ...] = ()  # that the family's models also write
    thought_start: str = "<think>\n"
    thought_end: str = "\n</think>\n\n"
    answer_start: str = ""
    preamble_start: str = ""  # of content that comes before a call, if it has a marker
    skipped: tuple[str, ...] = ()  # other markers between the messages of one reply

    @property
    def all_calls(self) -> tuple[CallSyntax, ...]:
        """Every call syntax that is parsed. Models of any family may write plain JSON."""
        return tuple(dict.fromkeys([self.calls, *self.other_calls, TOOL_CALL_JSON, BARE_JSON]))

    @property
    def separators(self) -> list[str]:
        """The markers that are dropped from the content."""
        return [x for x in (self.answer_start, self.preamble_start, *self.skipped) if x]

    def has_marker(self, token: str) -> bool:
        """Return whether a token's text is part of this format's markup."""
        return any(token in text for text in _markup(self))


def tagged(marker: str) -> str:
    """Return a special token's text in a form that no ordinary token can decode to."""
    return marker[0] + TAG + marker[1:]


@cache
def with_tagged_markers(reply_format: ReplyFormat, markers: frozenset[str]) -> ReplyFormat:
    """Return the format with `markers` tagged wherever they stand in its strings."""
    pattern = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))

    def convert(value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(pattern, lambda found: tagged(found[0]), value)
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        return value and replace(value, **{key: convert(x) for key, x in vars(value).items()})

    return convert(reply_format) if markers else reply_format


def fill(template: str, **values: str) -> str:
    """Replace a syntax string's placeholders, in one pass so that values are never searched."""
    return re.sub("|".join(values), lambda found: values[found[0]], template)


@cache
def _markup(reply_format: ReplyFormat) -> list[str]:
    """Return the format's strings, without its name and signature."""
    return _strings(astuple(reply_format)[2:])


def _strings(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [text for item in value for text in _strings(item)]
    return [value] if value else []


_JSON_HEAD = '{"name": "NAME", "arguments": '
_NEXT_TAG = "\n</tool_call>\n<tool_call>\n"
TOOL_CALL_JSON = CallSyntax("<tool_call>\n", _JSON_HEAD, "}", _NEXT_TAG, "\n</tool_call>")
BARE_JSON = CallSyntax("", '{"name": "NAME", "parameters": ', "}", "; ")
_JSON_ARRAY = CallSyntax("<tool_call>[", _JSON_HEAD, "}", ", ", "]</tool_call>")

_QWEN_PARAMETER = "<parameter=KEY>\nVALUE\n</parameter>\n"
_QWEN_XML = replace(
    TOOL_CALL_JSON,
    head="<function=NAME>\n",
    tail="</function>",
    parameters=ParameterSyntax(_QWEN_PARAMETER, _QWEN_PARAMETER),
)


def _glm(space: str) -> CallSyntax:
    parameter = f"<arg_key>KEY</arg_key>{space}<arg_value>VALUE</arg_value>{space}"
    parameters = ParameterSyntax(parameter, parameter)
    between = f"{space}<tool_call>"
    return CallSyntax("<tool_call>", f"NAME{space}", "</tool_call>", between, "", parameters)


def deepseek_marker(text: str) -> str:
    """Spell a DeepSeek marker, whose bars and underscores are not the ASCII ones."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "▁")


_DEEPSEEK_V3_1 = CallSyntax(
    deepseek_marker("<|tool_calls_begin|>"),
    deepseek_marker("<|tool_call_begin|>NAME<|tool_sep|>"),
    deepseek_marker("<|tool_call_end|>"),
    end=deepseek_marker("<|tool_calls_end|>"),
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V3_1,
    head=deepseek_marker("<|tool_call_begin|>function<|tool_sep|>NAME\n```json\n"),
    tail="\n```" + _DEEPSEEK_V3_1.tail,
    between="\n",
)


def _dsml(space: str, calls: str) -> CallSyntax:
    tag = deepseek_marker("|DSML|") + space
    parameter = f'<{tag}parameter name="KEY" string="%s">VALUE</{tag}parameter>\n'
    return CallSyntax(
        f"<{tag}{calls}>\n",
        f'<{tag}invoke name="NAME">\n',
        f"</{tag}invoke>",
        "\n",
        f"\n</{tag}{calls}>",
        ParameterSyntax(parameter % "true", parameter % "false"),
    )


_MISTRAL = CallSyntax("[TOOL_CALLS]", "NAME[ARGS]", between="[TOOL_CALLS]")
_MISTRAL_WITH_ID = replace(_MISTRAL, head="NAME[CALL_ID]UID[ARGS]")
_MISTRAL_ARRAY = replace(_JSON_ARRAY, start="[TOOL_CALLS][", tail=', "id": "UID"}', end="]")

# gpt-oss names the recipient before or after the channel, and may leave out the content type.
_HARMONY_HEADS = tuple(
    f"{address}{content_type}<|message|>"
    for channel in ("commentary", "analysis")
    for address in (
        f" to=functions.NAME<|channel|>{channel}",
        f"<|channel|>{channel} to=functions.NAME",
    )
    for content_type in (" json", " <|constrain|>json", " code", "")
)


def _mistral(name: str, signature: str, calls: CallSyntax) -> ReplyFormat:
    others = _MISTRAL, _MISTRAL_WITH_ID, _MISTRAL_ARRAY
    return ReplyFormat(name, signature, calls, others, "[THINK]", "[/THINK]")


# The first row whose signature is found applies.
FORMATS = (
    ReplyFormat(
        "gpt-oss",
        r"<\|channel\|>analysis",
        CallSyntax(
            "",
            _HARMONY_HEADS[0],
            between="<|call|><|start|>assistant",
            other_heads=_HARMONY_HEADS[1:],
        ),
        thought_start="<|channel|>analysis<|message|>",
        thought_end="<|end|><|start|>assistant",
        answer_start="<|channel|>final<|message|>",
        preamble_start="<|channel|>commentary<|message|>",
        skipped=(
            "<|channel|>final <|constrain|>json<|message|>",
            "<|start|>assistant",
            "<|end|>",
            "<|call|>",
        ),
    ),
    ReplyFormat(
        "gemma-4",
        r"<\|tool_call>",
        CallSyntax(
            "<|tool_call>",
            "call:NAME",
            "<tool_call|>",
            "<|tool_call>",
            parameters=ParameterSyntax('KEY:<|"|>VALUE<|"|>', "KEY:VALUE", ",", '<|"|>'),
        ),
        thought_start="<|channel>thought\n",
        thought_end="\n<channel|>",
    ),
    ReplyFormat("deepseek-v4.1", r"DSML.* calls>", _dsml(" ", "calls")),
    ReplyFormat("deepseek-v4", r"(?s)DSML.*tool_calls>", _dsml("", "tool_calls")),
    ReplyFormat("deepseek-v3.2", r"DSML", _dsml("", "function_calls")),
    ReplyFormat("deepseek-v3", r"(?s)tool▁sep.*```json", _DEEPSEEK_V3),
    ReplyFormat("deepseek-v3.1", r"tool▁sep", _DEEPSEEK_V3_1),
    ReplyFormat("glm-4.5", r"</arg_key>(\n|\\n)", _glm("\n"), thought_start="\n<think>\n"),
    ReplyFormat("glm-4.7", r"<arg_key>", _glm("")),
    ReplyFormat("qwen-xml", r"<function=", _QWEN_XML, (replace(_QWEN_XML, start=""),)),
    _mistral("mistral-with-ids", r"\[CALL_ID\]", _MISTRAL_WITH_ID),
    _mistral("mistral", r"\[ARGS\]", _MISTRAL),
    _mistral("mistral-v3", r"\[TOOL_CALLS\] \[", replace(_MISTRAL_ARRAY, start="[TOOL_CALLS] [")),
    _mistral("mistral-nemo", r"\[TOOL_CALLS\]|\[THINK\]", _MISTRAL_ARRAY),
    ReplyFormat(
        "phi-4-mini",
        r"<\|/tool\|>",
        replace(_JSON_ARRAY, start="<|tool_call|>[", end="]<|/tool_call|>"),
        (replace(_JSON_ARRAY, start="functools[", end="]"),),
    ),
    ReplyFormat("hermes", r"<tool_call>", TOOL_CALL_JSON),  # Qwen2.5, Qwen3 and SmolLM3
    ReplyFormat("llama-3", r"ipython", BARE_JSON, (replace(BARE_JSON, start="<|python_tag|>"),)),
    ReplyFormat("generic", "", _JSON_ARRAY),  # SmolLM2, and models that know no tools
)


def format_of(template: str) -> ReplyFormat:
    return next(row for row in FORMATS if re.search(row.signature, template))
