import json

import pytest

from kvboost import PromptError
from kvboost.text.files import decode_text
from kvboost.text.prompt_files import parse_prompts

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
