"""Constraints bind the answer and the calls in each family's format, and leave the thought free."""

import json
import re
from functools import partial

import pytest

from kvboost import OptionError
from kvboost.chat.conversation import Chat, ToolChoice
from tests.chat.families import ARGUMENTS, REPLIES, THOUGHT, TOOL

HI = [{"role": "user", "content": "Hi"}]
CITY = {"enum": ["Oslo", "Lima"]}
SCHEMA = {
    "type": "object",
    "properties": {"city": CITY},
    "required": ["city"],
    "additionalProperties": False,
}
THINKERS = [family for family, reply in REPLIES.items() if THOUGHT in reply]


def chat(family, tools=(), **fields):
    return Chat.of(HI, list(tools), effort="high" if family in THINKERS else None, **fields)


def tool(parameters, **fields):
    function = TOOL["function"] | {"parameters": parameters} | fields
    return {"type": "function", "function": function}


def thought_of(family):
    """Return the start of a family's reply, up to the end of its thought."""
    ends = r"</think>|\[/THINK\]|<channel\|>|<\|start\|>assistant"
    return re.match(rf"(?s).*?(?:{ends})", REPLIES[family])[0] if family in THINKERS else ""


@pytest.mark.parametrize("family", REPLIES)
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_valid_call_is_not_altered_by_its_grammar(serve_family, family, mode):
    engine = serve_family(family)
    engine.replies += [REPLIES[family]]
    strict = tool(TOOL["function"]["parameters"], strict=True)
    result = engine.generate(chat(family, [strict], tool_choice=ToolChoice(mode)), 400)
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("weather", ARGUMENTS)]
    assert (result.reasoning or "").strip() == THOUGHT * (family in THINKERS)
    assert (result.content, result.finish_reason) == ("", "stop")


@pytest.mark.parametrize("family", REPLIES)
def test_a_strict_call_fits_its_schema_when_the_model_wants_another_city(serve_family, family):
    engine = serve_family(family)
    engine.replies += [REPLIES[family]]
    result = engine.generate(chat(family, [tool(SCHEMA, strict=True)]), 400)
    assert result.tool_calls[0].arguments in ({"city": "Oslo"}, {"city": "Lima"})


@pytest.mark.parametrize("family", REPLIES)
def test_a_model_that_would_only_talk_is_made_to_call_or_to_fit_a_schema(serve_family, family):
    engine = serve_family(family)
    engine.replies += [thought_of(family) + "No, thank you."] * 3
    # Left to itself, a random model might open a thought and never close it.
    opening = engine.tokenizer.encode("<think>", add_special_tokens=False)[0]
    generate = partial(engine.generate, max_new_tokens=400, logit_bias={opening: -100})
    forced = generate(chat(family, [tool(SCHEMA)], tool_choice=ToolChoice("required")))
    assert [call.arguments["city"] in CITY["enum"] for call in forced.tool_calls] == [True]
    shaped = generate(chat(family), json_schema=SCHEMA)
    assert json.loads(shaped.content)["city"] in CITY["enum"]
    chosen = generate(chat(family), choice=["yes", "never"])
    assert chosen.content in ("yes", "never")
    for result in (forced, shaped, chosen):
        assert (result.reasoning or "").strip() == THOUGHT * (family in THINKERS)
        assert result.finish_reason == "stop"


@pytest.mark.parametrize("family", REPLIES)
def test_a_strict_tool_leaves_a_plain_answer_free_and_a_schema_leaves_calls(serve_family, family):
    engine = serve_family(family)
    opening = "<|channel|>final<|message|>" * (family == "gptoss")
    engine.replies += [thought_of(family) + opening + "Use {a} <b> or [c].", REPLIES[family]]
    free = engine.generate(chat(family, [tool(SCHEMA, strict=True)]), 400)
    assert (free.content, free.finish_reason) == ("Use {a} <b> or [c].", "stop")
    called = engine.generate(chat(family, [TOOL]), 400, json_schema=SCHEMA)
    assert [call.arguments for call in called.tool_calls] == [ARGUMENTS]


@pytest.mark.parametrize("prompt", ["Hi", HI], ids=["text", "chat"])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[a-f]{2}"}, r"[\d]{3}-[a-f]{2}"),
        ({"choice": ['a "b"', "é|c"]}, r'a "b"|é\|c'),
        ({"grammar": 'start: "(" NUMBER ")"\nNUMBER: /[0-9]{2}/'}, r"\([0-9]{2}\)"),
        ({"grammar": 'root ::= "x=" [0-9] ("!" | "?")'}, r"x=[0-9][!?]"),
    ],
)
def test_the_output_follows_a_regex_a_choice_or_a_grammar(serve, prompt, constraint, pattern):
    engine = serve()
    for seed in range(4):
        result = engine.generate(prompt, do_sample=True, seed=seed, **constraint)
        assert re.fullmatch(pattern, result.output_text)
        assert result.finish_reason == "stop"


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"regex": "("}, "regex cannot be followed"),
        ({"regex": "\ud800"}, "regex cannot be followed"),
        ({"grammar": "start: missing"}, "grammar cannot be followed"),
        ({"grammar": '{"grammars": []}'}, "grammar cannot be followed"),
        ({"grammar": "{ not JSON"}, "grammar cannot be followed"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice cannot be used together"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(serve, constraint, message):
    with pytest.raises(OptionError, match=message):
        serve().generate(HI, **constraint)


@pytest.mark.parametrize("values", [None, 5, "abc", []])
def test_a_strict_tool_with_a_malformed_enum_is_refused(serve_family, values):
    parameters = SCHEMA | {"properties": {"city": {"type": "string", "enum": values}}}
    with pytest.raises(OptionError, match="a tool's schema cannot be followed"):
        serve_family("qwen3_coder").generate(HI, 1, tools=[tool(parameters, strict=True)])


def test_a_constrained_answer_keeps_its_spaces_and_is_not_taken_for_a_call(serve_family):
    engine = serve_family("qwen3")
    engine.replies += [f"{thought_of('qwen3')}\n\n B", '{"name": "weather"}']
    assert engine.generate(HI, 99, choice=[" A", " B"]).content == " B"
    shaped = engine.generate(HI, 99, tools=[TOOL], json_schema={"type": "object"})
    assert (shaped.content, shaped.tool_calls) == ('{"name": "weather"}', ())
