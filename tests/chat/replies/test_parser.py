import json
import random
from dataclasses import replace

import jiter
import pytest

from kvboost import DeltaKind
from kvboost.chat.conversation import Chat
from kvboost.chat.formats import deepseek_marker
from kvboost.chat.replies.parser import ReplyParser
from kvboost.chat.tools import Tool
from tests.chat.families import ARGUMENTS, REPLIES, THOUGHT, TOOL, encoder_of, rendered
from tests.tools import needs_transformers

ASKED = [{"role": "user", "content": "Rain?"}]
ANY = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": {}}}
CALL = '{"name": "f", "arguments": {"a": "</tool_call>"}}'
ONE = [("f", {"a": "</tool_call>"})]


def parse(family, pieces, tools=(TOOL, ANY), **changes):
    """Return the content, reasoning and calls, and the stream with neighbouring deltas joined."""
    spec = encoder_of(family).prepare(Chat.of(ASKED, tools)).reply
    parser = ReplyParser(replace(spec, **changes))
    stream = []
    for delta in [x for piece in pieces for x in parser.add(piece)] + parser.add("", is_last=True):
        if stream and stream[-1][0] is delta.kind and not delta.call:
            stream[-1][1] += delta.text
        else:
            stream.append([delta.kind, delta.call.name if delta.call else delta.text])
    calls = [(call.name, call.arguments) for call in parser.calls]
    return (parser.content, parser.reasoning, calls), stream


@pytest.mark.parametrize("family", REPLIES)
def test_each_familys_reasoning_and_call_come_apart(family):
    reply = REPLIES[family]
    result, stream = parse(family, reply)
    assert result == ("", THOUGHT if THOUGHT in reply else None, [("weather", ARGUMENTS)])
    assert [json.loads(text) for kind, text in stream if kind is DeltaKind.ARGUMENTS] == [ARGUMENTS]


@pytest.mark.parametrize("family", sorted(REPLIES.keys() - {"short_ids"}))
def test_arguments_are_streamed_before_they_end(family):
    parser = ReplyParser(encoder_of(family).prepare(Chat.of(ASKED, [TOOL])).reply)
    deltas = parser.add(REPLIES[family].split("Paulo")[0])
    assert "".join(x.text for x in deltas if x.kind is DeltaKind.ARGUMENTS).endswith('"São ')


@pytest.mark.parametrize("family", REPLIES)
def test_the_result_is_the_same_however_a_reply_is_damaged_and_cut(family):
    chance, reply = random.Random(family), REPLIES[family]
    for _ in range(60):
        text = chance.choice([reply, reply * 2, f"So: {reply}\n Done. ", f" {reply} \n{reply}"])
        for _ in range(chance.randrange(3)):
            at, origin = chance.randrange(len(text) + 1), chance.randrange(len(reply))
            spliced = chance.choice(["", " ", "\n", '"', "\\", reply[origin : origin + 20]])
            text = text[:at] + spliced + text[at + chance.choice([0, 1, 9, 999]) :]
        cuts = sorted(chance.choices(range(len(text) + 1), k=8))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        tools = chance.choice([[TOOL], [TOOL], []])
        whole = parse(family, [text], tools)
        assert parse(family, text, tools) == parse(family, pieces, tools) == whole, text
        for kind, arguments in whole[1]:
            if kind is DeltaKind.ARGUMENTS:  # Anthropic's SDK parses them as they come
                jiter.from_json(arguments.encode(), partial_mode=True)


@pytest.mark.parametrize("size", [1, 3, 999])
@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", ONE),
        (f"So:\n<tool_call>[{CALL}, {CALL}]</tool_call>", "So:", ONE * 2),
        (f" [{CALL}]", "", ONE),
        (f"{CALL}; {CALL}", "", ONE * 2),
        (CALL.replace("arguments", "parameters"), "", ONE),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [("f", {"a": 1})]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", {"a": 1})]),
        ('<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        ('<tool_call>{"name": "f", "arguments": {"a": "x\ny"}}', "", [("f", {"a": "x\ny"})]),
        (CALL.replace('"f"', '"g"'), None, []),
        (f"<tool_call>{CALL[:-2]}", None, []),
        (f"<tool_call>{CALL[:-1]}", None, []),
        ('{"name": "f", "arguments": {"a": NaN}}', None, []),
        (f"As in {CALL}, a <tool or <tool_ \n", None, []),
        (f"<tool_call>{CALL}</tool_call>\nDone.", "\nDone.", ONE),
        ('{"name": "f", "arguments": {"a": 1e999}}', None, []),
        ('{"name": "f", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}", None, []),
        ("Use <think> and </think>.", None, []),
        ("[1] says so", None, []),
        ("[]", None, []),
        pytest.param("[" * 5000, None, [], id="brackets"),
    ],
)
def test_json_calls_are_parsed_for_any_model_and_the_rest_stays_text(written, text, calls, size):
    pieces = [written[at : at + size] for at in range(0, len(written), size)]
    assert parse("smollm2", pieces)[0] == (written if text is None else text, None, calls)


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>A product.<|end|><|start|>assistant"
            "<|channel|>final<|message|>42",
            ("42", "A product.", []),
        ),
        (
            "gptoss",
            "<|channel|>commentary<|message|>A moment.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}',
            ("A moment.", None, [("f", {"a": 1})]),
        ),
        (
            "qwen3",
            f"<think>\nI write <tool_call>.\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>",
            ("", "I write <tool_call>.", ONE),
        ),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
            "<|channel|>final<|message|>Done.",
            ("Looking.\n\nDone.", None, []),
        ),
        ("qwen3", "<think>\n\n</think>\n\nYes.", ("Yes.", None, [])),
        (
            "qwen3_6",
            "Opened by the template.\n</think>\n\nYes.",
            ("Yes.", "Opened by the template.", []),
        ),
        ("qwen3_6", "Cut sh", ("", "Cut sh", [])),
        (
            "qwen3_coder",
            "<function=weather>\n<parameter=city>\n 12\n\n</parameter>\n</function>\n</tool_call>",
            ("", None, [("weather", {"city": " 12\n"})]),
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=a>\nx </parameter> y\n</parameter>\n"
            "<parameter=b>\n{'c': True}\n</parameter>\n<parameter=d>\n</parameter>\n</function>",
            ("", None, [("f", {"a": "x </parameter> y", "b": {"c": True}, "d": ""})]),
        ),
        (
            "mistral_medium_3_5",
            "Two.[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}",
            ("Two.", None, [("f", {}), ("f", {})]),
        ),
        (
            "llama3_2",
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}',
            ("", None, [("f", {})]),
        ),
        ("glm4_7", "</think><tool_call>f</tool_call>", ("", None, [("f", {})])),
    ],
)
def test_replies_as_models_write_them(family, reply, expected):
    assert parse(family, reply)[0] == parse(family, [reply])[0] == expected


@pytest.mark.parametrize(
    ("family", "tag", "which"),
    [
        ("qwen3_coder", "</parameter>\n", 0),
        ("qwen3_coder", "</parameter>\n", 1),
        ("glm4moe", "</arg_value>", 0),
        ("glm4_7", "</arg_value>", 0),
        ("deepseekv4_1_flash", deepseek_marker("</|DSML| parameter>"), 0),
        ("deepseekv4_1_flash", deepseek_marker("</|DSML| parameter>"), 1),
    ],
)
def test_a_parameter_ends_where_its_closing_tag_is_missing(family, tag, which):
    parts = REPLIES[family].split(tag)
    reply = tag.join(parts[: which + 1]) + tag.join(parts[which + 1 :])
    assert parse(family, reply) == parse(family, [reply]) == parse(family, REPLIES[family])


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("<parameter=other>", {}),
        ("<parameter=city>", {}),
        ("as in <parameter=days>", {}),
        ("</function>", {}),
        ("</function>\n</tool_call>", {}),
        ("<parameter=days>", {"must_call": True}),
    ],
)
def test_a_tag_that_cannot_be_the_next_parameter_is_part_of_the_value(line, changes):
    city = f"São\n{line}\nPaulo"
    reply = REPLIES["qwen3_coder"].replace("São Paulo", city)
    for pieces in reply, [reply]:
        calls = parse("qwen3_coder", pieces, **changes)[0][2]
        assert calls == [("weather", ARGUMENTS | {"city": city})]


def test_a_missing_closing_tag_does_not_swallow_the_next_call():
    reply = REPLIES["qwen3_coder"].replace("</parameter>\n</function>", "</function>")
    reply += "\n" + reply[reply.index("<tool_call>") :]
    for pieces in reply, [reply]:
        assert parse("qwen3_coder", pieces)[0][2] == [("weather", ARGUMENTS)] * 2


def test_a_call_fails_if_a_tag_inside_a_value_was_taken_for_the_next_parameter():
    reply = REPLIES["qwen3_coder"].replace("São Paulo", "São\n<parameter=days>\nPaulo")
    for pieces in reply, [reply]:
        content, _, calls = parse("qwen3_coder", pieces)[0]
        assert (calls, "<parameter=days>\nPaulo" in content) == ([], True)


def test_a_call_that_breaks_off_is_streamed_as_failed_and_ends_up_as_content():
    text = 'So: <tool_call>{"name": "f", "arguments": {"a": "b'
    result, stream = parse("qwen2_5", text)
    assert result == (text, None, [])
    assert [kind.value for kind, _ in stream] == [
        "content",
        "call_start",
        "arguments",
        "call_failed",
    ]


def test_only_the_first_call_is_kept_if_parallel_calls_are_off():
    result, stream = parse("qwen2_5", REPLIES["qwen2_5"] * 2, one_call=True)
    assert (result, len(stream)) == (("", None, [("weather", ARGUMENTS)]), 3)


def random_value(chance, depth=0):
    text = "".join(chance.choices(["a", "1", '"', "\\", "é", "{", "]", ",", ":", " b", "\nc"], k=4))
    scalars = [f"x{text}", chance.randrange(-9, 99), 0.5, True, False]
    if depth > 1:
        return chance.choice(scalars)
    inner = [random_value(chance, depth + 1) for _ in range(chance.randrange(3))]
    return chance.choice([*scalars, inner, {f"k{n}": item for n, item in enumerate(inner)}])


def random_reply(family, chance):
    """Return tools, the calls, and how the family's own template writes those calls."""
    calls = [("f", {key: random_value(chance) for key in "abc"[: chance.randrange(4)]})]
    types = {str: "string", bool: "boolean", list: "array", dict: "object"}
    properties = {k: {"type": types.get(type(x), "number")} for k, x in calls[0][1].items()}
    tools = [Tool.named("f", "F.", {"type": "object", "properties": properties})]
    calls *= 1 if family in ("gptoss", "llama3_2") else chance.randint(1, 2)
    written = [{"name": name, "arguments": arguments} for name, arguments in calls]
    prompt = rendered(family, Chat.of(ASKED, tools))
    chat = Chat.of([*ASKED, {"role": "assistant", "tool_calls": written}], tools)
    encoder = encoder_of(family)
    whole = encoder._tokenizer.decode(encoder.encode(chat, for_generation=False).tolist())
    opened = prompt.rstrip().endswith("<think>")
    start = len(prompt.rstrip().removesuffix("<think>"))
    return tools, calls, whole[start:].lstrip().removeprefix("<think>" * opened), prompt


@pytest.mark.parametrize("family", REPLIES)
def test_calls_that_a_familys_template_writes_are_read_back(family):
    chance = random.Random(family)
    for _ in range(20):
        tools, calls, reply, _ = random_reply(family, chance)
        assert parse(family, [reply], tools)[0][2] == calls, reply


@pytest.mark.parametrize(
    ("family", "model_type"), [("qwen3", "qwen3"), ("qwen3_6", "qwen3_5"), ("gemma4", "gemma4")]
)
def test_the_parser_of_transformers_agrees(family, model_type):
    needs_transformers("5.27", "its response templates")
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing import parse_response

    (template,) = [x for types, x in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types]
    prompt = rendered(family, Chat.of(ASKED, [TOOL]))
    theirs = parse_response(REPLIES[family], template, prefix=prompt, tools=[TOOL])
    calls = [(x["function"]["name"], x["function"]["arguments"]) for x in theirs["tool_calls"]]
    assert parse(family, REPLIES[family])[0] == ("", theirs["reasoning_content"].strip(), calls)
