"""The one rule for request fields: a hint is accepted, and a demand is honoured or refused."""

import json
import re

import pytest

from kvboost.chat import hints
from tests.chat.families import TOOL
from tests.models import byte_tokenizer, tiny_model
from tests.server.clients import SCHEMA
from tests.server.hosts import HELLO, hosted, post

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TEXT, TGI = "/v1/completions", "/generate"
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}
LARK = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}


def ask(url, path, key="a", words=HELLO[0]["content"], tokens=20, **fields):
    """Send some words in the protocol of `path`."""
    messages = {"messages": [{"role": "user", "content": words}], "max_tokens": tokens}
    bodies = {
        RESPONSES: {"input": words, "max_output_tokens": tokens},
        TEXT: {"prompt": words, "max_tokens": tokens},
        TGI: {"inputs": words},
    }
    return post(url, path, key, **bodies.get(path, messages) | fields)


def answer(response):
    found = response.json()
    if "choices" in found:
        (choice,) = found["choices"]
        return choice["text"] if "text" in choice else choice["message"]["content"]
    return found.get("output", [found])[0]["content"][0]["text"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 9}, "metadata": {"a": 1}}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        (RESPONSES, {"text": {"verbosity": "low"}, "reasoning": {"effort": "low", "summary": "a"}}),
        (RESPONSES, {"tools": [{"type": "web_search"}], "truncation": "auto", "user": "u"}),
        (CHAT, {"store": True, "verbosity": "low", "reasoning_effort": "of next year"}),
        (CHAT, {"web_search_options": {}, "prediction": {"type": "content", "content": "a"}}),
        (CHAT, {"thinking": True, "reasoning": "high", "reasoning_effort": 50}),
        (CHAT, {"messages": [{"role": "tool", "tool_call_id": 7, "content": "rain"}]}),
        (CHAT, {"messages": [{"role": "assistant", "content": [{"type": "thinking"}]}]}),
        (TGI, {"parameters": {"typical_p": 0.95, "max_new_tokens": 2}}),
    ],
)
def test_a_hint_is_served(process, path, fields):
    response = ask(process, path, **fields)
    assert response.status_code == 200, response.text


def test_what_is_ignored_is_logged_once_by_name_and_without_its_value(host, caplog, monkeypatch):
    monkeypatch.setattr(hints, "_logged", set())
    _, url = host()
    for _ in range(3):
        ask(url, RESPONSES, tools=[{"type": "web_search"}], **{"new\nfield": "confidential"})
    ignored = [line for line in caplog.messages if line.startswith("ignoring")]
    assert [re.search("'.*'", line)[0] for line in ignored] == [r"'new\nfield'", "'web_search'"]
    assert "confidential" not in caplog.text


@pytest.mark.parametrize(
    ("path", "fields", "said"),
    [
        (CHAT, {"bad_words": ["a"]}, "bad_words is not supported"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        (CHAT, {"structured_outputs": {"of_next_year": "a"}}, "of_next_year"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex and guided_choice"),
        (CHAT, {"guided_regex": "("}, "guided_regex cannot be followed"),
        (CHAT, {"guided_choice": []}, "guided_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "x"}}}, "not among the"),
        (CHAT, {"messages": [{"role": "user", "images": ["a"]}]}, "images is not supported"),
        (CHAT, {"messages": [{"role": "user", "content": [{"image_url": "a"}]}]}, "'image_url'"),
        (RESPONSES, {"tools": [TOOL]}, 'a tool needs a "name"'),
        (RESPONSES, {"input": [{"id": "msg_1"}] * 2}, "one item twice"),
        (MESSAGES, {"tools": [TOOL]}, "belongs to the OpenAI API"),
        (TEXT, {"suffix": "end"}, "suffix is not supported"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "'web_search' is not supported"),
        (RESPONSES, {"input": [{"role": "user", "content": [IMAGE]}]}, "'input_image' is not"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation is not supported"),
        (
            RESPONSES,
            {
                "tools": [{"type": "custom", "name": "patch", "format": LARK}],
                "tool_choice": "required",
            },
            "with a grammar is not supported",
        ),
        (
            MESSAGES,
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "'web_search_20250305' is not supported",
        ),
        (CHAT, {"max_tokens": -1}, "max_tokens must be"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens must be"),
        (TEXT, {"max_tokens": -1}, "max_tokens must be"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens must be"),
        (MESSAGES, {"max_tokens": -1}, "max_tokens must be"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences must be"),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused_in_the_clients_words(process, path, fields, said):
    response = ask(process, path, stream=True, **fields)
    assert (response.status_code, said in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("old", "new", "value", "pattern"),
    [
        ("guided_choice", "choice", ["yes", "no"], "yes|no"),
        ("guided_regex", "regex", "[a-c]{4}", "[a-c]{4}"),
        ("guided_json", "json", SCHEMA, '{"city": "(Oslo|Lima)"}'),
        ("guided_json", "json", json.dumps(SCHEMA), '{"city": "(Oslo|Lima)"}'),
        ("guided_grammar", "grammar", 'root ::= "n" [0-9]', "n[0-9]"),
    ],
)
def test_vllms_constraints_are_enforced(process, path, old, new, value, pattern):
    for fields in ({old: value}, {"structured_outputs": {new: value}}):
        assert re.fullmatch(pattern, answer(ask(process, path, **fields)))


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_response_format_is_enforced_in_the_other_protocols_too(process, path):
    shape = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    assert json.loads(answer(ask(process, path, response_format=shape))).keys() == {"city"}


def test_tgis_regex_is_enforced(process):
    parameters = {"grammar": {"type": "regex", "value": "[a-c]{4}"}}
    assert re.fullmatch(
        "[a-c]{4}", ask(process, TGI, parameters=parameters).json()["generated_text"]
    )


@pytest.mark.parametrize(
    ("path", "wording"),
    [
        (CHAT, r"This model's maximum context length is 4096 tokens\. .* 50\d\d tokens"),
        (RESPONSES, "exceeds the context window"),
        (MESSAGES, r"prompt is too long: 50\d\d tokens > 4096 maximum"),
        (TGI, "`inputs` must have less than 4096 tokens. Given: 5001"),
    ],
)
def test_a_prompt_past_the_context_gets_the_wording_that_clients_know(process, path, wording):
    response = ask(process, path, words="a" * 5000)
    assert (response.status_code, bool(re.search(wording, response.text))) == (400, True)


def test_a_prompt_past_the_pool_gets_it_too(host):
    response = ask(host({"max_cache_bytes": 384 * 300})[1], MESSAGES, words="a" * 1000)
    assert re.match(r"prompt is too long: \d+ tokens > 300 m", response.json()["error"]["message"])


def test_each_conversations_billing_header_does_not_cost_the_exact_hit(process):
    def usage(version):
        header = f"x-anthropic-billing-header: cc_version=2.1.{version}; cc_entrypoint=cli;"
        system = [{"type": "text", "text": text} for text in (header, "Billed rules. " * 30)]
        return ask(process, MESSAGES, system=system, cache_salt="billing").json()["usage"]

    usage("a1f")
    assert [usage("9c2")[name] for name in ("input_tokens", "exact")] == [1, True]


def test_reordered_tools_and_schema_keys_are_an_exact_hit(process):
    tools = [TOOL, {"type": "function", "function": {"name": "trip", "parameters": SCHEMA}}]
    ask(process, CHAT, tools=tools, cache_salt="tools")
    reordered = json.loads(json.dumps(tools[::-1], sort_keys=True))
    usage = ask(process, CHAT, tools=reordered, cache_salt="tools").json()["usage"]
    assert usage["prompt_tokens_details"] == {
        "cached_tokens": usage["prompt_tokens"] - 1,
        "moved_tokens": 0,
        "exact": True,
    }


def test_a_suffix_is_written_with_the_models_infill_tokens(serve):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], True)
    engine = serve(tiny_model(vocab_size=len(tokenizer)), tokenizer)
    expected = engine.generate("<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>", 20)
    with hosted(engine) as url:
        found = ask(url, TEXT, words="def f(", suffix="): pass", temperature=0)
        spelled = ask(url, TEXT, words="def f(", suffix="): pass<|fim_middle|>").json()["usage"]
    assert answer(found) == expected.output_text
    assert found.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    assert spelled["prompt_tokens"] == expected.prompt_tokens + len("<|fim_middle|>")


def test_a_real_model_continues_the_final_message(serve_real):
    messages = [
        {"role": "user", "content": "What is the capital of Peru?"},
        {"role": "assistant", "content": "The capital of Peru is"},
    ]
    with hosted(engine := serve_real()) as url:
        fields = {"messages": messages, "continue_final_message": True, "temperature": 0}
        found = ask(url, CHAT, tokens=2, add_generation_prompt=False, **fields)
    assert answer(found) == " Lima."
    assert engine.generate(messages, 2, continue_final_message=True).content == " Lima."
