import json

import pytest

from kvboost import PromptError
from kvboost.chat.infill import Infill
from kvboost.text.files import decode_text
from kvboost.text.prompt_files import parse_prompts
from tests.chat.families import ARGUMENTS, PARAMETERS, TOOL, rendered, tokenizer_of

CHAT = [{"role": "user", "content": "Grüße\u2028世界"}]
RECORDS = [
    "plain",
    {"prompt": "keyed", "other": None},
    {"prompt": [1, 2]},
    {"messages": CHAT},
    {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": CHAT}},
    {"custom_id": "2", "url": "/v1/completions", "body": {"prompt": "batched"}},
]
LINES = "\n".join(json.dumps(each, ensure_ascii=False) for each in RECORDS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "written",
    [LINES, "\n " + LINES.replace("\n", " \r\n\r\n") + "\n\n", json.dumps(RECORDS, indent=2)],
    ids=["lines", "blank lines and CRLF", "array"],
)
def test_every_form_reads_alike(written, encoding):
    parsed = parse_prompts(decode_text(written.encode(encoding), "f"), "f")
    assert [prompt for _, prompt in parsed] == ["plain", "keyed", [1, 2], CHAT, CHAT, "batched"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ('"a"\n\n{"prompt": "b"\n"c"', "f, line 3: not JSON"),
        ('"a"\n"b" "c"', "f, line 2: not JSON"),
        ('"a"\n""', "f, line 2: expected a string"),
        ('"a"\n5', "f, line 2: expected a string"),
        ('{"text": "a"}', "f, line 1: expected"),
        ('{"prompt": "a", "messages": [{}]}', "either"),
        ('{"body": 3}', "f, line 1: expected"),
        ('{"messages": [{"role": "user"}]}', 'f, line 1: the "content" of message 0'),
        ('[\n"a",\n{"prompt": 1}\n]', "f, line 3: expected"),
        ('[\n"a"\n"b"]', "f, line 3: not JSON"),
        ('["a",', "one array"),
        ('["a"]\n["b"]', "one array"),
        ('[{"role": "user", "content": "a"}]\n[{"role": "user", "content": "b"}]', "one array"),
        ('"a"\n{"messages": "hi"}', 'f, line 2: "messages" must be a list'),
        ('{"messages": [1, 2]}', "f, line 1: message 0"),
        ('{"prompt": [1, -2]}', "f, line 1: token id -2"),
        ('"a"\n"\\ud800"', "f, line 2: .* not valid Unicode"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "f, line 1: .* Unicode"),
        pytest.param("[" * 100_000, "too deep", id="deep"),
        ("[]", "no prompts"),
        (" \n", "no prompts"),
    ],
)
def test_a_broken_line_is_named(written, message):
    with pytest.raises(PromptError, match=message):
        parse_prompts(written, "f")


RULES, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}
CALL = {"type": "function", "id": "c", "function": {"name": "weather", "arguments": ARGUMENTS}}
HISTORY = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "Yes."},
]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "weather", "description": "The forecast.", "input_schema": PARAMETERS}],
    "messages": [
        QUESTION,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Yes."}],
        },
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function"} | TOOL["function"]],
    "input": [
        QUESTION,
        {"type": "function_call", "call_id": "c"} | CALL["function"],
        {"type": "function_call_output", "call_id": "c", "output": "Yes."},
    ],
}
SHAREGPT = [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Rain?"}]


def as_rendered(written, name="f"):
    return [rendered("qwen2_5", prompt) for _, prompt in parse_prompts(written, name)]


def by_transformers(messages, tools=None):
    apply = tokenizer_of("qwen2_5").apply_chat_template
    return apply(messages, tools=tools, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [RULES, *HISTORY], "tools": [TOOL]},
        {"messages": HISTORY, "system": "Be brief.", "tools": json.dumps([TOOL["function"]])},
        {"custom_id": "1", "params": ANTHROPIC | {"max_tokens": 9}},
        {"custom_id": "1", "url": "/v1/responses", "body": RESPONSES | {"model": "any"}},
    ],
    ids=["openai", "dataset", "anthropic batch", "responses batch"],
)
def test_tools_and_a_top_level_system_prompt_are_read_as_the_server_reads_them(record):
    assert as_rendered(json.dumps(record)) == [by_transformers([RULES, *HISTORY], [TOOL])]


@pytest.mark.parametrize(
    "written",
    [
        json.dumps({"id": 1, "conversations": SHAREGPT}),
        json.dumps([{"conversations": SHAREGPT}], indent=1),
        json.dumps(SHAREGPT),
        json.dumps([{"from": "System", "value": "Be brief."}, QUESTION | {"role": "USER "}]),
        json.dumps([RULES, QUESTION], indent=1),
        json.dumps({"system": "Be brief.", "prompt": "Rain?"}),
        "system,prompt\nBe brief.,Rain?\n",
    ],
)
def test_one_conversation_reads_alike_in_every_form(written):
    assert as_rendered(written) == [by_transformers([RULES, QUESTION])]


@pytest.mark.parametrize(
    "written",
    [
        'id,prompt\n1,"a, ""b"";\nc"\n2,d\n',
        'Prompts of May\n\n"Id";" Prompt "\n1;"a, ""b"";\nc"\n;\n\n2;d',
        'prompt\tnote\n"a, ""b"";\nc"\tx\nd\n',
        'prompt\n"a, ""b"";\nc"\nd\n',
    ],
)
def test_a_table_gives_its_prompt_column(written):
    assert [prompt for _, prompt in parse_prompts(written, "f")] == ['a, "b";\nc', "d"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("id,prompt\n1,a\n2,b, c\n", "f, line 3: not CSV .*quote a prompt"),
        ('id,prompt\n1,"a\n2,b\n', "f, line 2: not CSV"),
        ("id,prompt\n1,a\n2,\n", 'f, line 3: the "prompt" cell is empty'),
        ('{"prompt": "a", "tools": [{"function": {}}]}', 'line 1: .* needs a "name"'),
        ('{"input": "a", "previous_response_id": "r"}', "line 1: previous_response_id"),
        ('{"instruction": "a", "input": "b"}', 'line 1: give the whole text as "prompt"'),
        ('{"input": [{"content": [{"type": "input_image"}]}]}', "line 1: .*'input_image'"),
    ],
)
def test_a_record_that_would_be_misread_is_refused(written, message):
    with pytest.raises(PromptError, match=message):
        parse_prompts(written, "f")


@pytest.mark.parametrize(
    "columns",
    [
        {"params": {"temperature": 0}},
        {"reasoning": "Because.", "thinking": True},
        {"conversations": SHAREGPT, "input": "other"},
        {"tools": "calculator"},
        {"tools": ["calculator"]},
    ],
)
def test_other_columns_of_a_dataset_are_ignored(columns):
    written = "\n".join(json.dumps(x | columns) for x in ({"prompt": "a"}, {"messages": CHAT}))
    assert [prompt for _, prompt in parse_prompts(written, "f")] == ["a", CHAT]


def test_a_table_with_no_prompt_column_is_not_taken_for_broken_json():
    with pytest.raises(PromptError, match='no header with a column called "prompt"'):
        parse_prompts("id,text\n1,a\n", "f.csv")


def test_any_role_and_a_suffix_are_read():
    chat = {"messages": [{"role": "human", "content": [{"type": "text", "text": "Rain?"}]}]}
    assert "Rain?" in as_rendered(json.dumps(chat))[0]
    assert parse_prompts('{"prompt": "a", "suffix": "b"}', "f")[0][1] == Infill("a", "b")
